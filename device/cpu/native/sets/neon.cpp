#if defined(__aarch64__)
#include "sets/prelude.h"

namespace ringmill::neon {
#include "simd/neon.h"
#include "kernels/all.h"
}  // namespace ringmill::neon
#endif
