#if defined(__x86_64__)
#include "sets/prelude.h"

#define RINGMILL_BF16_DOT
#define RINGMILL_BYTE_DOT
RINGMILL_TARGET_BEGIN("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16")
namespace ringmill::avx512 {
#include "simd/avx512.h"
#include "kernels/all.h"
}  // namespace ringmill::avx512
RINGMILL_TARGET_END
#endif
