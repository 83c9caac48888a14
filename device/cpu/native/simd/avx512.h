constexpr int kLanes = 16;
constexpr int kTileRows = 8;
constexpr int kAccumulators = 16;  // of 32 registers; enough to hide a six-cycle dot product on two pipes
#include "simd/types.h"

RINGMILL_INLINE Floats splat(float value) { return _mm512_set1_ps(value); }
RINGMILL_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
RINGMILL_INLINE Floats from_halves(Halves halves) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves); }
RINGMILL_INLINE Halves to_halves(Floats values) {
  return (Halves)_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT);
}

#ifdef RINGMILL_BF16_DOT
// Each lane of a and b holds two bf16 values.
RINGMILL_INLINE Floats dot_add(Floats a, Floats b, Floats c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b); }
#endif
