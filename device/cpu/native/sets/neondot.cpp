#if defined(__aarch64__)
#include "sets/prelude.h"

#define RINGMILL_BYTE_DOT
namespace ringmill::neondot {
#include "simd/neon.h"
#include "kernels/all.h"
}  // namespace ringmill::neondot
#endif
