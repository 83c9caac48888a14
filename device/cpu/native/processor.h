// Asks the processor which kernel sets it can run. Only code built for the baseline instruction set may include this.
#pragma once

#include <string>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace ringmill {

// Fastest first. Each name is a file under sets/.
inline std::vector<std::string> runnable_sets() {
  std::vector<std::string> sets;
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA also has F16C, which older compilers cannot ask about.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  if (has_vnni && __builtin_cpu_supports("avx512bf16")) sets.push_back("avx512");
  if (has_vnni) sets.push_back("avx512vnni");
  if (has_avx512) sets.push_back("avx512f");
  unsigned eax, ebx, ecx, edx;  // older compilers cannot ask about AVX-VNNI by name either
  if (has_avx2 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI)) sets.push_back("avxvnni");
  if (has_avx2) sets.push_back("avx2");
#elif defined(__aarch64__)
  constexpr unsigned long kI8mm = 1 << 13;  // HWCAP2_I8MM, which older C libraries lack
  const bool has_dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  if (has_dot && (getauxval(AT_HWCAP2) & kI8mm)) sets.push_back("neoni8mm");
  if (has_dot) sets.push_back("neondot");
  sets.push_back("neon");
#endif
  sets.push_back("portable");
  return sets;
}

}  // namespace ringmill
