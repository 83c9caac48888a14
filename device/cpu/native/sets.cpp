// The kernel sets in this build. CMake defines RINGMILL_BUILT_SETS as, for example, SET(avx2)SET(portable).
#include "kernel.h"
#include "processor.h"

namespace ringmill {

#define SET(name)                    \
  namespace name {                   \
  extern const KernelSet kernel_set; \
  }
RINGMILL_BUILT_SETS
#undef SET

const std::map<std::string, const KernelSet*>& built_sets() {
#define SET(name) {#name, &name::kernel_set},
  static const std::map<std::string, const KernelSet*> sets{RINGMILL_BUILT_SETS};
  return sets;
}

std::vector<std::string> kernel_sets() {
  std::vector<std::string> names = runnable_sets();
  std::erase_if(names, [](const std::string& name) { return !built_sets().contains(name); });
  return names;
}

}  // namespace ringmill
