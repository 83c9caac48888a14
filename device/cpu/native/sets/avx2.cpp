#if defined(__x86_64__)
#include "sets/prelude.h"

RINGMILL_TARGET_BEGIN("avx2,fma,f16c")
namespace ringmill::avx2 {
#include "simd/avx2.h"
#include "kernels/all.h"
}  // namespace ringmill::avx2
RINGMILL_TARGET_END
#endif
