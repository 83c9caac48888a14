#include "pool.h"

namespace ringmill {
namespace {

constexpr Index kPrefetchBytes = 8192;

// Claims one item from a worker's range. The owner takes items from the front. Other workers steal from the back, so
// that the owner keeps the items whose weights it has already prefetched.
bool claim(std::atomic<std::uint64_t>& unclaimed, bool owner, Index& item, Index& run_end) {
  std::uint64_t range = unclaimed.load(std::memory_order_relaxed);
  while (static_cast<std::uint32_t>(range) < range >> 32) {
    const std::uint64_t rest = owner ? range + 1 : range - (std::uint64_t{1} << 32);
    if (unclaimed.compare_exchange_weak(range, rest, std::memory_order_acquire, std::memory_order_relaxed)) {
      run_end = range >> 32;
      item = owner ? static_cast<std::uint32_t>(range) : run_end - 1;
      return true;
    }
  }
  return false;
}

}  // namespace

void Pool::Buffer::reserve(Index bytes) {
  if (bytes <= bytes_) return;
  char* grown = static_cast<char*>(std::aligned_alloc(kCacheLine, round_up(bytes, kCacheLine)));
  if (!grown) throw std::bad_alloc();
  data_.reset(grown);
  bytes_ = bytes;
}

Pool::Pool(int workers) : count_(std::max(workers, 1)), workers_(count_) {
  try {
    for (int worker = 1; worker < count_; ++worker)
      threads_.emplace_back([this, worker] { worker_loop(worker, closed_); });
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  closed_ = true;
  wake_signal_.notify();
  for (auto& thread : threads_) thread.join();
}

void Pool::reserve(const Program& program) {
  const std::lock_guard lock(one_run_);
  Index shared_bytes = 0, own_bytes = 0;
  for (const auto& kernel : program) {
    shared_bytes = std::max(shared_bytes, kernel->shared_bytes);
    own_bytes = std::max(own_bytes, kernel->own_bytes);
  }
  shared_.reserve(shared_bytes);
  for (Worker& worker : workers_) worker.scratch.reserve(own_bytes);
}

void Pool::run(const Program& program, Span* spans, WorkerSpan* worker_spans) {
  reserve(program);
  const std::lock_guard lock(one_run_);
  program_ = &program;
  spans_ = spans;
  worker_spans_ = worker_spans;
  kernel_ = phase_ = 0;
  finished_ = false;
  advance(0);
  worker_loop(0, finished_);
}

void Pool::worker_loop(int worker, const std::atomic<bool>& until) {
  for (;;) {
    const std::uint32_t seen = wake_signal_.count();
    if (until) return;
    work(worker);
    if (until || wake_signal_.count() != seen) continue;
    prefetch_upcoming(worker);
    wake_signal_.wait(seen);
  }
}

// Runs this worker's own items, then steals from the others. The phase cannot end until this worker has subtracted
// `done` from `unfinished_`, so all the items that one call claims belong to the same phase.
void Pool::work(int worker) {
  Index done = 0;
  std::int64_t start = 0;
  for (int i = 0; i < count_; ++i) {
    for (Index item, run_end; claim(workers_[(worker + i) % count_].unclaimed, i == 0, item, run_end); ++done) {
      if (std::int64_t unset = 0; done == 0 && started_.load(std::memory_order_relaxed) == 0) {
        started_.compare_exchange_strong(unset, now(), std::memory_order_relaxed);
      }
      if (done == 0 && worker_spans_) start = now();
      const Context context{shared_.data(), workers_[worker].scratch.data(), i == 0 && done > 0, run_end};
      (*program_)[kernel_]->run(phase_, item, context);
    }
  }
  if (start) record_worker_span(worker, start);
  if (done > 0 && unfinished_.fetch_sub(done, std::memory_order_acq_rel) == done) {
    finish_phase();
    advance(worker);
  }
}

void Pool::record_worker_span(int worker, std::int64_t start) const {
  WorkerSpan& worker_span = worker_spans_[kernel_ * count_ + worker];
  const std::int64_t end = now();
  worker_span = {worker_span.start ? worker_span.start : start, end, worker_span.busy + end - start};
}

void Pool::finish_phase() {
  if (++phase_ < (*program_)[kernel_]->phases) return;
  const std::int64_t end = now(), start = started_.load(std::memory_order_relaxed);
  spans_[kernel_++] = {start ? start : end, end};
  started_.store(0, std::memory_order_relaxed);
  phase_ = 0;
}

// Starts the next phase that has several items, and wakes the workers. A phase of one item runs on this thread instead,
// whose cache still holds its input.
void Pool::advance(int worker) {
  const Program& program = *program_;
  while (kernel_ < program.size()) {
    Kernel& kernel = *program[kernel_];
    const Index items = kernel.plan(phase_, count_);
    if (items > 1) {
      for (std::size_t next = kernel_ + 1; next < program.size(); ++next) {
        if (program[next]->weights.empty()) continue;
        upcoming_.store(program[next]->weights.data(), std::memory_order_relaxed);
        upcoming_bytes_.store(program[next]->weights.size(), std::memory_order_relaxed);
        break;
      }
      unfinished_.store(items, std::memory_order_relaxed);
      for (int i = 0; i < count_; ++i) {
        const std::uint64_t next = items * i / count_, end = items * (i + 1) / count_;
        // Empty ranges are not stored. Once the last item is published, other workers may finish this phase and publish
        // the next one, and a late store of an empty range would overwrite that.
        if (next < end) workers_[i].unclaimed.store(end << 32 | next, std::memory_order_release);
      }
      return wake_signal_.notify();
    }
    if (items == 1) {
      if (started_.load(std::memory_order_relaxed) == 0) started_.store(now(), std::memory_order_relaxed);
      const std::int64_t start = worker_spans_ ? now() : 0;
      kernel.run(phase_, 0, {shared_.data(), workers_[worker].scratch.data(), false, 1});
      if (start) record_worker_span(worker, start);
    }
    finish_phase();
  }
  finished_ = true;
  // Only worker 0, the caller, waits for the end. Waking the others for nothing would take longer than a small op.
  if (worker != 0) wake_signal_.notify();
}

// An idle worker prefetches the start of its share of the next matmul's weights. A prefetch never faults, so a stale
// address does no harm.
void Pool::prefetch_upcoming(int worker) const {
  const auto start = reinterpret_cast<std::uintptr_t>(upcoming_.load(std::memory_order_relaxed));
  const Index share = upcoming_bytes_.load(std::memory_order_relaxed) / count_;
  for (Index offset = 0; offset < std::min(share, kPrefetchBytes); offset += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const char*>(start + worker * share + offset), 0, 2);
  }
}

}  // namespace ringmill
