// The worker pool and the replay loop.
//
// There is no coordinating thread. Whichever worker finishes the last item of a phase starts the next phase. A barrier
// therefore waits only for unfinished items: if the system deschedules a worker, the others steal its unclaimed items.
#pragma once

#include "queues.h"
#include "wake_signal.h"

namespace ringmill {

// When one kernel ran: from when its first items were handed out to the last worker's finish.
struct Span {
  std::int64_t start, end;
};

// When one worker ran its items of one kernel. `busy` leaves out its waits between the kernel's phases.
struct WorkerSpan {
  std::int64_t start, end, busy;
};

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
  // Lets a worker other than the first run only on these CPUs. If the system refuses, it runs where it did.
  void pin(int worker, const std::vector<int>& cpus);

  class Buffer {
   public:
    void reserve(Index bytes);
    char* data() const { return data_.get(); }

   private:
    std::unique_ptr<char, decltype(&std::free)> data_{nullptr, std::free};
    Index bytes_ = 0;
  };

 private:
  struct alignas(2 * kCacheLine) Worker {
    Buffer scratch;
    std::vector<std::int64_t> joined_ns;  // what each of the phase's joined kernels took in this worker's latest item
  };

  void stop();
  void worker_loop(int worker, const std::atomic<bool>& until);
  void work(int worker);
  void run_item(int worker, Index item, const Context& context);
  void advance(int worker);
  void publish(Index items);
  void record_worker_span(int worker, std::int64_t start) const;
  void finish_phase(int worker);
  void divide_span(int worker, Span whole);
  void prefetch_upcoming(int worker) const;

  const int count_;
  std::vector<Worker> workers_;
  Queues queues_;
  std::vector<std::thread> threads_;
  Buffer shared_;
  std::mutex one_run_;

  // The position in the running program. It is written only between phases, and a worker may read it only while it
  // holds a claimed item.
  alignas(2 * kCacheLine) const Program* program_ = nullptr;
  Span* spans_ = nullptr;
  WorkerSpan* worker_spans_ = nullptr;
  std::size_t kernel_ = 0, kernels_end_ = 0;  // the kernels of this phase
  int phase_ = 0;
  Index items_ = 0, batch_ = 1;  // a queue's entry stands for `batch_` items, which is 1 unless they are very many
  std::int64_t started_ = 0;

  alignas(2 * kCacheLine) std::atomic<Index> unfinished_{0};

  alignas(2 * kCacheLine) std::atomic<bool> finished_{false}, closed_{false};
  std::atomic<const char*> upcoming_{nullptr};
  std::atomic<Index> upcoming_bytes_{0};
  WakeSignal wake_signal_;
};

}  // namespace ringmill
