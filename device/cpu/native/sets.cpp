// Asks the processor which kernel sets it can run. This file is built for the baseline instruction set.
#include "kernel.h"

#if defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace ringmill {

#define RINGMILL_SET(name)                   \
  namespace name {                           \
  std::unique_ptr<Kernel> make(const Call&); \
  }
RINGMILL_SET(avx512)
RINGMILL_SET(avx512vnni)
RINGMILL_SET(avx512f)
RINGMILL_SET(avx2)
RINGMILL_SET(neondot)
RINGMILL_SET(neon)
RINGMILL_SET(portable)

std::vector<std::pair<std::string, MakeKernel>> kernel_sets() {
  std::vector<std::pair<std::string, MakeKernel>> sets;
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA also has F16C, which older compilers cannot ask about.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  if (has_vnni && __builtin_cpu_supports("avx512bf16")) sets.emplace_back("avx512", avx512::make);
  if (has_vnni) sets.emplace_back("avx512vnni", avx512vnni::make);
  if (has_avx512) sets.emplace_back("avx512f", avx512f::make);
  if (has_avx2) sets.emplace_back("avx2", avx2::make);
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.emplace_back("neondot", neondot::make);
  sets.emplace_back("neon", neon::make);
#endif
  sets.emplace_back("portable", portable::make);
  return sets;
}

}  // namespace ringmill
