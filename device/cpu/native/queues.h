// The work items of the running phase, in a queue for each worker.
//
// Starting a phase writes no queue. It publishes a phase number and a count, and a queue that still has an older number
// is taken to hold its worker's even share. A bit for each queue says whether it has items, so a worker that runs out
// of its own touches only queues that it can steal from. A barrier thus moves a few cache lines for each worker.
#pragma once

#include <atomic>
#include <bit>

#include "kernel.h"

namespace ringmill {

struct Range {
  Index first = 0, end = 0;

  explicit operator bool() const { return first < end; }
};

// What a worker starts with: neighbouring items, so that it reads weights as one stream.
constexpr Range even_share(Index items, Index worker, Index workers) {
  return {items * worker / workers, items * (worker + 1) / workers};
}

class Queues {
 public:
  static constexpr Index kMostItems = 0xffff;
  using Phase = std::uint64_t;  // number << 32 | items

  explicit Queues(int workers) : count_(workers), queues_(workers), stocked_(ceil_div(workers, 64)) {}

  // Every item of the last phase must have finished.
  void publish(Index items) {
    for (int first = 0; first < count_; first += 64) {
      std::uint64_t bits = 0;
      for (int worker = first; worker < std::min(first + 64, count_); ++worker) {
        bits |= std::uint64_t{items >= count_ || even_share(items, worker, count_)} << worker % 64;
      }
      stocked_[first / 64].bits.store(bits, std::memory_order_relaxed);
    }
    phase_.store(((phase() >> 32) + 1) << 32 | items, std::memory_order_release);
  }

  Phase phase() const { return phase_.load(std::memory_order_acquire); }

  // Claims the first item of the range that it returns. The rest are in this worker's queue, and may yet be stolen.
  // The range is empty if no item is left, or the phase is over.
  Range claim(Phase phase, int worker) {
    if (const Range own = take(phase, worker, false)) return own;
    // In this order a worker tries its neighbours first, which share its cache or its NUMA node.
    for (unsigned distance = 1; distance < std::bit_ceil<unsigned>(count_); ++distance) {
      const int victim = worker ^ distance;
      if (victim >= count_ || !is_stocked(victim)) continue;
      const Range stolen = take(phase, victim, true);
      if (const Range rest{stolen.first + 1, stolen.end}) {
        queues_[worker].bits.store(packed(phase, rest), std::memory_order_release);
        toggle_stocked(worker);
      }
      if (stolen) return stolen;
    }
    return {};
  }

 private:
  struct alignas(2 * kCacheLine) Word {
    std::atomic<std::uint64_t> bits{0};
  };

  static std::uint64_t packed(Phase phase, Range range) { return phase >> 32 << 32 | range.end << 16 | range.first; }

  // The owner takes the first item. A thief takes the later half, so that both go on reading memory in order, and the
  // owner keeps the items whose weights it has already prefetched.
  Range take(Phase phase, int owner, bool stealing) {
    auto& queue = queues_[owner].bits;
    for (std::uint64_t seen = queue.load(std::memory_order_acquire);;) {
      Range left{static_cast<std::uint16_t>(seen), static_cast<std::uint16_t>(seen >> 16)};
      if (seen >> 32 != phase >> 32) {
        if (this->phase() != phase) return {};
        left = even_share(static_cast<std::uint32_t>(phase), owner, count_);
      }
      if (!left) return {};
      const Index middle = (left.first + left.end) / 2;
      const Range kept = stealing ? Range{left.first, middle} : Range{left.first + 1, left.end};
      if (queue.compare_exchange_weak(seen, packed(phase, kept), std::memory_order_acq_rel)) {
        if (!kept) toggle_stocked(owner);
        return stealing ? Range{middle, left.end} : left;
      }
    }
  }

  bool is_stocked(int worker) const {
    return stocked_[worker / 64].bits.load(std::memory_order_relaxed) >> worker % 64 & 1;
  }

  // One worker may empty a queue just before its owner refills it. Two toggles give the right bit in either order.
  void toggle_stocked(int worker) {
    stocked_[worker / 64].bits.fetch_xor(std::uint64_t{1} << worker % 64, std::memory_order_relaxed);
  }

  const int count_;
  std::vector<Word> queues_;  // phase number << 32 | end << 16 | first
  std::vector<Word> stocked_;
  alignas(2 * kCacheLine) std::atomic<Phase> phase_{0};
};

}  // namespace ringmill
