constexpr int kLanes = 8;
constexpr int kTileRows = 6, kAccumulators = 12;  // of 16 registers
constexpr int kWholePanelRows = 2, kDecodingRows = 5, kByteTileRows = 5;
constexpr bool kFastLookup = true;
#include "simd/types.h"

RINGMILL_INLINE Floats splat(float value) { return _mm256_set1_ps(value); }
RINGMILL_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
RINGMILL_INLINE Words widen(Halves halves) { return (Words)_mm256_cvtepu16_epi32((__m128i)halves); }
RINGMILL_INLINE Words widen_bytes(const char* from) {
  return (Words)_mm256_cvtepu8_epi32(_mm_set_epi64x(0, load<long long>(from)));
}
RINGMILL_INLINE Ints widen_signed_bytes(const char* from) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_set_epi64x(0, load<long long>(from)));
}
RINGMILL_INLINE Floats from_halves(Halves halves) { return _mm256_cvtph_ps((__m128i)halves); }
RINGMILL_INLINE Halves to_halves(Floats values) { return (Halves)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }
RINGMILL_INLINE Bytes lookup(Bytes table, Bytes at) { return (Bytes)_mm256_shuffle_epi8((__m256i)table, (__m256i)at); }
RINGMILL_INLINE Words pair_sums(Shorts values, Shorts factors = Shorts{} + 1) {
  return (Words)_mm256_madd_epi16((__m256i)values, (__m256i)factors);
}

#ifdef RINGMILL_BYTE_DOT
constexpr bool kSignedWeights = false;
RINGMILL_INLINE Words dot_bytes(Bytes w, Bytes x, Words sum) {
  return (Words)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)w, (__m256i)x);
}
#else
RINGMILL_INLINE Shorts pair_products(Bytes w, Bytes x) { return (Shorts)_mm256_maddubs_epi16((__m256i)w, (__m256i)x); }
#endif
