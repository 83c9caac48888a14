// Runs a program on one thread, cut into the items that a larger pool would get, and times each of them.
// device/perf/simulation.py replays the result on that pool.
#pragma once

#include "pool.h"

namespace ringmill {

struct RehearsedPhase {
  Index kernel, planning_ns;
  std::vector<Index> item_ns, item_bytes;
};

inline std::vector<RehearsedPhase> rehearse(const Program& program, int workers) {
  std::vector<RehearsedPhase> phases;
  Pool::Buffer shared, own;
  for (const auto& kernel : program) shared.reserve(kernel->shared_bytes), own.reserve(kernel->own_bytes);
  for (std::size_t index = 0; index < program.size(); ++index) {
    Kernel& kernel = *program[index];
    for (int phase = 0; phase < kernel.phases; ++phase) {
      const std::int64_t start = now();
      const Index items = kernel.plan(phase, workers);
      RehearsedPhase timed{static_cast<Index>(index), now() - start, {}, {}};
      for (int worker = 0; worker < workers; ++worker) {
        const Index first = items * worker / workers, end = items * (worker + 1) / workers;
        for (Index item = first; item < end; ++item) {
          const Context context{shared.data(), own.data(), item > first, end};
          const std::int64_t began = now();
          kernel.run(phase, item, context);
          timed.item_ns.push_back(now() - began);
          timed.item_bytes.push_back(kernel.streamed_bytes(phase, item, context));
        }
      }
      if (items) phases.push_back(timed);
    }
  }
  return phases;
}

}  // namespace ringmill
