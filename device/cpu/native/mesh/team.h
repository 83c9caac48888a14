// The worker pools of an in-process mesh. One call runs a program on each of them at the same time.
#pragma once

#include <deque>

#include "pool.h"

namespace ringmill {

class Team {
 public:
  // The thread that calls `run` acts as worker 0 of the first member's pool.
  explicit Team(Pool& first) : first_(first) {}

  ~Team() {
    for (Member& member : others_) {
      member.program = nullptr;
      member.started.notify();
      if (member.thread.joinable()) member.thread.join();
    }
  }

  // Adds a member, and starts the thread that acts as worker 0 of its pool. The thread inherits the caller's affinity.
  void add(Pool& pool) {
    Member& member = others_.emplace_back(pool);
    member.thread = std::thread([&member] {
      for (std::uint32_t runs = 0; member.started.wait(runs), member.program; ++runs) {
        member.pool.run(*member.program, member.spans.data());
        member.finished.notify();
      }
    });
  }

  const Pool& first() const { return first_; }

  // Only the first member's times are recorded in `spans` and `worker_spans`.
  void run(const std::vector<const Program*>& programs, Span* spans, WorkerSpan* worker_spans) {
    const std::lock_guard lock(one_run_);
    if (programs.size() != others_.size() + 1) throw std::invalid_argument("a team needs a program per member");
    // Everything that can throw happens before any member starts. A member that had started would wait for ever in its
    // first all-gather.
    first_.reserve(*programs[0]);
    for (std::size_t i = 0; i < others_.size(); ++i) {
      others_[i].pool.reserve(*(others_[i].program = programs[i + 1]));
      others_[i].spans.resize(programs[i + 1]->size());
    }
    for (Member& member : others_) member.started.notify();
    first_.run(*programs[0], spans, worker_spans);
    for (Member& member : others_) member.finished.wait(runs_);
    ++runs_;
  }

 private:
  struct alignas(2 * kCacheLine) Member {
    explicit Member(Pool& pool) : pool(pool) {}

    Pool& pool;
    const Program* program = nullptr;
    std::vector<Span> spans;
    WakeSignal started, finished;
    std::thread thread;
  };

  Pool& first_;
  std::deque<Member> others_;
  std::mutex one_run_;
  std::uint32_t runs_ = 0;
};

}  // namespace ringmill
