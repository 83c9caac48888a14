// Everything from outside that kernels use. It is included before a set switches its instructions on, so that library
// code, which the linker shares between sets, is built for the baseline processor. So a unit must never include a
// library's header itself.
#pragma once

#include <sys/socket.h>
#include <unistd.h>

#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <thread>
#include <type_traits>
#include <utility>

#include "kernel.h"
#include "numbers.h"

namespace ringmill {
#if defined(__x86_64__)
inline const bool is_intel = (__builtin_cpu_init(), __builtin_cpu_is("intel"));
inline const bool is_early_zen = __builtin_cpu_is("amd") && !__builtin_cpu_supports("avx512f");  // up to Zen 3
inline const bool is_zen4 = __builtin_cpu_is("amd") && !is_early_zen && !__builtin_cpu_supports("avx512vp2intersect");
#else
constexpr bool is_intel = false, is_early_zen = false, is_zen4 = false;
#endif
}  // namespace ringmill

#define RINGMILL_PRAGMA(text) _Pragma(#text)
#if defined(RINGMILL_EMULATE_X86)  // the tests' way to run the sets beyond AVX2 on a processor without them
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include "intrinsics.h"  // in tests/support/emulator
#elif defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(__clang__)
#define RINGMILL_TARGET_BEGIN(features) \
  RINGMILL_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define RINGMILL_TARGET_END RINGMILL_PRAGMA(clang attribute pop)
#else
#define RINGMILL_TARGET_BEGIN(features) RINGMILL_PRAGMA(GCC push_options) RINGMILL_PRAGMA(GCC target(features))
#define RINGMILL_TARGET_END RINGMILL_PRAGMA(GCC pop_options)
#endif

// Emulated and sanitized kernels would take many minutes to build unrolled.
#if defined(RINGMILL_EMULATE_X86) || defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define RINGMILL_INLINE inline
#define RINGMILL_UNROLL
#else
#define RINGMILL_INLINE inline __attribute__((always_inline))
#define RINGMILL_UNROLL RINGMILL_PRAGMA(GCC unroll 128)
#endif

// Pins a vector to a register and hides its value from the optimiser. Otherwise the compiler reorders a long sum of
// integers, runs out of registers and spills the terms to memory.
#if defined(__x86_64__) && !defined(RINGMILL_EMULATE_X86)
#define RINGMILL_IN_REGISTER(vector) asm volatile("" : "+v"(vector))
#elif defined(__aarch64__)
#define RINGMILL_IN_REGISTER(vector) asm volatile("" : "+w"(vector))
#else
#define RINGMILL_IN_REGISTER(vector)
#endif
