// A kernel is an op bound to its arguments, cut into work items that any worker may claim.
#pragma once

#include <algorithm>
#include <chrono>
#include <memory>
#include <span>
#include <vector>

#include "call.h"

namespace ringmill {

constexpr Index kCacheLine = 64;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// CLOCK_MONOTONIC, the clock behind Python's time.monotonic_ns().
inline std::int64_t now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// What a worker brings to an item.
struct Context {
  char* shared;    // scratch for all workers; it keeps its contents from one phase of a kernel to the next
  char* own;       // this worker's scratch
  bool continues;  // this worker has just run the item before
  Index run_end;   // and is likely to go on up to this one. Both only steer prefetching
};

class Kernel {
 public:
  explicit Kernel(const Call& call) : live_(call.optional("live")) {}
  virtual ~Kernel() = default;

  // Runs on one thread once everything before has finished, so it may read device data. Returns the number of items.
  virtual Index plan(int phase, int workers) = 0;
  virtual void run(int phase, Index item, const Context& context) const = 0;

  int phases = 1;  // a barrier stands between one and the next
  Index shared_bytes = 0;
  Index own_bytes = 0;
  std::span<const char> weights;  // what workers prefetch while they wait for this kernel

 protected:
  // Rows past the live count only fill the trace's bucket, and cost nothing.
  Index live_rows(Index capacity) const { return live_ ? std::clamp<Index>(live_.integer(0), 0, capacity) : capacity; }

 private:
  View live_;
};

using MakeKernel = std::unique_ptr<Kernel> (*)(const Call&);

// The kernel sets that this processor can run, fastest first.
std::vector<std::pair<std::string, MakeKernel>> kernel_sets();

}  // namespace ringmill
