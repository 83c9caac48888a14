constexpr int kLanes = 4;
constexpr int kTileRows = 5;
constexpr int kAccumulators = 20;  // of 32 registers
#include "simd/types.h"

RINGMILL_INLINE Floats splat(float value) { return vdupq_n_f32(value); }
RINGMILL_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
RINGMILL_INLINE Floats from_halves(Halves halves) { return vcvt_f32_f16((float16x4_t)halves); }
RINGMILL_INLINE Halves to_halves(Floats values) { return (Halves)vcvt_f16_f32(values); }
