constexpr int kLanes = 8;
constexpr int kTileRows = 6;
constexpr int kAccumulators = 12;  // of 16 registers
#include "simd/types.h"

RINGMILL_INLINE Floats splat(float value) { return _mm256_set1_ps(value); }
RINGMILL_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
RINGMILL_INLINE Floats from_halves(Halves halves) { return _mm256_cvtph_ps((__m128i)halves); }
RINGMILL_INLINE Halves to_halves(Floats values) { return (Halves)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }
