#if defined(__x86_64__)
#include "sets/prelude.h"

RINGMILL_TARGET_BEGIN("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
namespace ringmill::avx512f {
#include "simd/avx512.h"
#include "kernels/all.h"
}  // namespace ringmill::avx512f
RINGMILL_TARGET_END
#endif
