// Runs a program on each member of a mesh at once, in one call.
#pragma once

#include <deque>

#include "pool.h"

namespace ringmill {

class Team {
 public:
  // The caller of `run` is this pool's first worker.
  explicit Team(Pool& first) : first_(first) {}

  ~Team() {
    for (Member& member : others_) {
      member.program = nullptr;
      member.started.announce();
      if (member.thread.joinable()) member.thread.join();
    }
  }

  // Starts the thread that is this pool's first worker. It inherits the caller's affinity.
  void add(Pool& pool) {
    Member& member = others_.emplace_back(pool);
    member.thread = std::thread([&member] {
      for (std::uint32_t runs = 0; member.started.wait(runs), member.program; ++runs) {
        member.pool.run(*member.program, member.spans.data());
        member.finished.announce();
      }
    });
  }

  const Pool& first() const { return first_; }

  // The spans and shifts are the first member's.
  void run(const std::vector<const Program*>& programs, Span* spans, Shift* shifts) {
    const std::lock_guard only(one_run_);
    if (programs.size() != others_.size() + 1) throw std::invalid_argument("a team needs a program per member");
    // Whatever can throw comes first: a member that has started would wait for the others for ever.
    first_.reserve(*programs[0]);
    for (std::size_t i = 0; i < others_.size(); ++i) {
      others_[i].pool.reserve(*(others_[i].program = programs[i + 1]));
      others_[i].spans.resize(programs[i + 1]->size());
    }
    for (Member& member : others_) member.started.announce();
    first_.run(*programs[0], spans, shifts);
    for (Member& member : others_) member.finished.wait(runs_);
    ++runs_;
  }

 private:
  struct alignas(2 * kCacheLine) Member {
    explicit Member(Pool& pool) : pool(pool) {}

    Pool& pool;
    const Program* program = nullptr;
    std::vector<Span> spans;
    News started, finished;
    std::thread thread;
  };

  Pool& first_;
  std::deque<Member> others_;
  std::mutex one_run_;
  std::uint32_t runs_ = 0;
};

}  // namespace ringmill
