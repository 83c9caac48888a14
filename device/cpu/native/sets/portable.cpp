#include "sets/prelude.h"

namespace ringmill::portable {
#include "simd/portable.h"
#include "kernels/all.h"
}  // namespace ringmill::portable
