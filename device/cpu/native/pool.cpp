#include "pool.h"

#include <pthread.h>

#include <numeric>
#include <utility>

namespace ringmill {
namespace {

constexpr Index kPrefetchBytes = 8192;

}  // namespace

void Pool::Buffer::reserve(Index bytes) {
  if (bytes <= bytes_) return;
  char* grown = static_cast<char*>(std::aligned_alloc(kCacheLine, round_up(bytes, kCacheLine)));
  if (!grown) throw std::bad_alloc();
  data_.reset(grown);
  bytes_ = bytes;
}

Pool::Pool(int workers) : count_(std::max(workers, 1)), workers_(count_), queues_(count_) {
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

void Pool::pin(int worker, const std::vector<int>& cpus) {
  cpu_set_t set{};
  for (const int cpu : cpus) CPU_SET(cpu, &set);
  pthread_setaffinity_np(threads_.at(worker - 1).native_handle(), sizeof set, &set);
}

void Pool::reserve(const Program& program) {
  const std::lock_guard lock(one_run_);
  Index shared_bytes = 0, own_bytes = 0;
  std::size_t joined = 0, most_joined = 0;
  for (const auto& kernel : program) {
    most_joined = std::max(most_joined, joined = kernel->joins ? joined + 1 : 1);
    shared_bytes = std::max(shared_bytes, kernel->shared_bytes);
    own_bytes = std::max(own_bytes, kernel->own_bytes);
  }
  shared_.reserve(shared_bytes);
  for (Worker& worker : workers_) {
    worker.scratch.reserve(own_bytes);
    if (worker.joined_ns.size() < most_joined) worker.joined_ns.resize(most_joined);
  }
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

// Runs items until there are none to claim. The phase cannot end until this worker has subtracted `done` from
// `unfinished_`, so all the items that one call claims belong to the same phase.
void Pool::work(int worker) {
  const Queues::Phase phase = queues_.phase();
  Index done = 0, next = -1;
  std::int64_t start = 0;
  while (const Range claimed = queues_.claim(phase, worker)) {
    if (done == 0 && worker_spans_) start = now();
    const Index run_end = std::min(claimed.end * batch_, items_);
    for (Index item = claimed.first * batch_; item < std::min((claimed.first + 1) * batch_, items_); next = ++item) {
      run_item(worker, item, {shared_.data(), workers_[worker].scratch.data(), done++ == 0, item == next, run_end});
    }
  }
  if (start) record_worker_span(worker, start);
  if (done > 0 && unfinished_.fetch_sub(done, std::memory_order_acq_rel) == done) {
    finish_phase(worker);
    advance(worker);
  }
}

void Pool::run_item(int worker, Index item, const Context& context) {
  if (kernels_end_ == kernel_ + 1) return (*program_)[kernel_]->run(phase_, item, context);
  std::int64_t before = now();
  for (std::size_t kernel = kernel_; kernel < kernels_end_; ++kernel) {
    (*program_)[kernel]->run(0, item, context);
    const std::int64_t after = now();
    workers_[worker].joined_ns[kernel - kernel_] = after - std::exchange(before, after);
  }
}

void Pool::record_worker_span(int worker, std::int64_t start) const {
  WorkerSpan& worker_span = worker_spans_[kernel_ * count_ + worker];
  const std::int64_t end = now();
  worker_span = {worker_span.start ? worker_span.start : start, end, worker_span.busy + end - start};
}

void Pool::finish_phase(int worker) {
  if (++phase_ < (*program_)[kernel_]->phases) return;
  const std::int64_t end = now();
  spans_[kernel_] = {started_ ? started_ : end, end};
  if (kernels_end_ > kernel_ + 1) divide_span(worker, spans_[kernel_]);
  kernel_ = kernels_end_;
  started_ = phase_ = 0;
}

// Joined kernels ran at the same time. Each is given the share of their span that it had of the last item.
void Pool::divide_span(int worker, Span whole) {
  const std::int64_t* shares = workers_[worker].joined_ns.data();
  const std::size_t count = kernels_end_ - kernel_;
  const double total = std::max(std::accumulate(shares, shares + count, 0.0), 1.0);
  std::int64_t end = whole.end;
  for (std::size_t i = count; i-- > 0;) {  // backwards, because the first kernel's entries hold the whole
    const auto part = [&](std::int64_t ns) { return static_cast<std::int64_t>(ns * (shares[i] / total)); };
    const std::int64_t start = i ? end - part(whole.end - whole.start) : whole.start;
    spans_[kernel_ + i] = {start, std::exchange(end, start)};
    for (int each = 0; worker_spans_ && each < count_; ++each) {
      const WorkerSpan all = worker_spans_[kernel_ * count_ + each];
      if (!all.start) continue;
      const std::int64_t from = start + part(all.start - whole.start);
      worker_spans_[(kernel_ + i) * count_ + each] = {from, from + part(all.busy), part(all.busy)};
    }
  }
}

// Starts the next phase that has several items, and wakes the workers. A phase of one item runs on this thread instead,
// whose cache still holds its input.
void Pool::advance(int worker) {
  const Program& program = *program_;
  while (kernel_ < program.size()) {
    kernels_end_ = joined_end(program, kernel_);
    Index items = 0;
    for (std::size_t kernel = kernel_; kernel < kernels_end_; ++kernel) items = program[kernel]->plan(phase_, count_);
    if (items > 0 && !started_) started_ = now();
    if (items > 1) return publish(items);
    if (items == 1) {
      const std::int64_t start = worker_spans_ ? now() : 0;
      run_item(worker, 0, {shared_.data(), workers_[worker].scratch.data(), true, false, 1});
      if (start) record_worker_span(worker, start);
    }
    finish_phase(worker);
  }
  finished_ = true;
  // Only worker 0, the caller, waits for the end. Waking the others for nothing would take longer than a small op.
  if (worker != 0) wake_signal_.notify();
}

void Pool::publish(Index items) {
  for (std::size_t next = kernel_ + 1; next < program_->size(); ++next) {
    const std::span<const char> weights = (*program_)[next]->weights;
    if (weights.empty()) continue;
    upcoming_.store(weights.data(), std::memory_order_relaxed);
    upcoming_bytes_.store(weights.size(), std::memory_order_relaxed);
    break;
  }
  items_ = items, batch_ = ceil_div(items, Queues::kMostItems);
  unfinished_.store(items, std::memory_order_relaxed);
  queues_.publish(ceil_div(items, batch_));
  wake_signal_.notify();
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
