// The worker pool and the replay loop.
//
// There is no coordinating thread. Whichever worker finishes the last item of a phase starts the next phase. A barrier
// therefore waits only for unfinished items: if the system deschedules a worker, the others steal its unclaimed items.
#pragma once

#include "wake_signal.h"

namespace ringmill {

// When one kernel ran: from the first worker's start to the last worker's finish.
struct Span {
  std::int64_t start, end;
};

// When one worker ran its items of one kernel. `busy` leaves out its waits between the kernel's phases.
struct WorkerSpan {
  std::int64_t start, end, busy;
};

using Program = std::vector<std::unique_ptr<Kernel>>;

class Pool {
 public:
  explicit Pool(int workers);
  ~Pool();

  // Runs the kernels in order and fills one span for each. The calling thread is worker 0.
  // `worker_spans`, if given, is [kernels, workers] of zeros.
  void run(const Program& program, Span* spans, WorkerSpan* worker_spans = nullptr);
  // Allocates the scratch that the program needs, so that running it cannot fail.
  void reserve(const Program& program);
  int workers() const { return count_; }

  class Buffer {
   public:
    void reserve(Index bytes);
    char* data() const { return data_.get(); }

   private:
    std::unique_ptr<char, decltype(&std::free)> data_{nullptr, std::free};
    Index bytes_ = 0;
  };

 private:
  // Each worker starts on a run of neighbouring items, so that it reads weights as one stream.
  struct alignas(2 * kCacheLine) Worker {
    std::atomic<std::uint64_t> unclaimed{0};  // end << 32 | next
    Buffer scratch;
  };

  void stop();
  void worker_loop(int worker, const std::atomic<bool>& until);
  void work(int worker);
  void advance(int worker);
  void record_worker_span(int worker, std::int64_t start) const;
  void finish_phase();
  void prefetch_upcoming(int worker) const;

  const int count_;
  std::vector<Worker> workers_;
  std::vector<std::thread> threads_;
  Buffer shared_;
  std::mutex one_run_;

  // The position in the running program. It is written only between phases, and a worker may read it only while it
  // holds a claimed item.
  alignas(2 * kCacheLine) const Program* program_ = nullptr;
  Span* spans_ = nullptr;
  WorkerSpan* worker_spans_ = nullptr;
  std::size_t kernel_ = 0;
  int phase_ = 0;

  alignas(2 * kCacheLine) std::atomic<Index> unfinished_{0};
  std::atomic<std::int64_t> started_{0};

  alignas(2 * kCacheLine) std::atomic<bool> finished_{false}, closed_{false};
  std::atomic<const char*> upcoming_{nullptr};
  std::atomic<Index> upcoming_bytes_{0};
  WakeSignal wake_signal_;
};

}  // namespace ringmill
