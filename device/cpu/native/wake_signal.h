// A wake-up signal: a counter that one thread increments and other threads wait on.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "kernel.h"

namespace ringmill {

// A waiting thread spins, then yields, then sleeps. Spinning suits waits inside a step, which take a few microseconds.
// Waits between steps take a few hundred, about as long as waking from a sleep, so the thread stays awake but yields
// its core to the HTTP thread. A longer wait means that the server is idle.
constexpr std::int64_t kSpinNs = 30'000;
constexpr std::int64_t kYieldNs = 2'000'000;

class WakeSignal {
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

  void notify() {
    ++count_;
    if (sleepers_ == 0) return;
    {
      // A sleeper holds this lock from its last check of the count until it sleeps, so it cannot miss the wake-up.
      const std::lock_guard lock(sleep_);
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
