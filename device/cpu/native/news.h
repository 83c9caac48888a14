// A counter that threads wait on.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "kernel.h"

namespace ringmill {

// Waits inside a step are a few microseconds: spin. Waits between steps are a few hundred: offer the core to the HTTP
// thread but stay awake, because waking from a sleep costs about as much. After that the server is idle.
constexpr std::int64_t kSpinNs = 30'000;
constexpr std::int64_t kYieldNs = 2'000'000;

class News {
 public:
  std::uint32_t count() const { return count_; }

  // Returns once the count is no longer `seen`.
  void wait(std::uint32_t seen, std::int64_t spin_ns = kSpinNs) {
    const std::int64_t start = now();
    for (std::int64_t waited = 0; waited < kYieldNs; waited = now() - start) {
      for (int spin = 0; spin < 16; ++spin) {
        if (count_ != seen) return;
        relax();
      }
      if (waited > spin_ns) std::this_thread::yield();
    }
    std::unique_lock lock(sleep_);
    ++sleepers_;
    wake_.wait(lock, [&] { return count_ != seen; });
    --sleepers_;
  }

  void announce() {
    ++count_;
    if (sleepers_ == 0) return;
    {
      const std::lock_guard sleepers_are_waiting(sleep_);
    }
    wake_.notify_all();
  }

 private:
  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  std::atomic<std::uint32_t> count_{0};
  std::atomic<int> sleepers_{0};
  std::mutex sleep_;
  std::condition_variable wake_;
};

}  // namespace ringmill
