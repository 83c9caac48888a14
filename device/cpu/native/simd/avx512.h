constexpr int kLanes = 16;
// Float tiles of 12 and 14 rows would fit the 32 registers, but measured no faster on Ice Lake: that core sustains
// about one vector load per cycle, and a taller tile still loads an input for every two multiplies.
constexpr int kTileRows = 8, kAccumulators = 16;
constexpr int kWholePanelRows = 8, kDecodingRows = 8, kByteTileRows = 8;
constexpr bool kFastLookup = true;
#include "simd/types.h"

RINGMILL_INLINE Floats splat(float value) { return _mm512_set1_ps(value); }
RINGMILL_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
RINGMILL_INLINE Words widen(Halves halves) { return (Words)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)halves); }
RINGMILL_INLINE Words widen_bytes(const char* from) { return widen((Halves)_mm256_cvtepu8_epi16(load<__m128i>(from))); }
RINGMILL_INLINE Ints widen_signed_bytes(const char* from) {
  return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from));
}
RINGMILL_INLINE Floats from_halves(Halves halves) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves); }
RINGMILL_INLINE Halves to_halves(Floats values) {
  return (Halves)_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT);
}
RINGMILL_INLINE Bytes lookup(Bytes table, Bytes at) { return (Bytes)_mm512_shuffle_epi8((__m512i)table, (__m512i)at); }
// From a table of 64. Only this set has it.
RINGMILL_INLINE Shorts pick_shorts(const char* table, Shorts at) {
  return (Shorts)_mm512_permutex2var_epi16(load<__m512i>(table), (__m512i)at, load<__m512i>(table + kVectorBytes));
}
RINGMILL_INLINE Words pair_sums(Shorts values, Shorts factors = Shorts{} + 1) {
  return (Words)_mm512_madd_epi16((__m512i)values, (__m512i)factors);
}

#ifdef RINGMILL_BYTE_DOT
constexpr bool kSignedWeights = false;
RINGMILL_INLINE Words dot_bytes(Bytes w, Bytes x, Words sum) {
  return (Words)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)x);
}
#ifndef RINGMILL_EMULATE_X86
#define RINGMILL_SHORT_DOT
RINGMILL_INLINE Words dot_shorts(Shorts a, Shorts b, Words sum) {
  return (Words)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}
#endif
#else
RINGMILL_INLINE Shorts pair_products(Bytes w, Bytes x) { return (Shorts)_mm512_maddubs_epi16((__m512i)w, (__m512i)x); }
#endif

#ifdef RINGMILL_BF16_DOT
// Each lane of a and b holds two bf16 values.
RINGMILL_INLINE Floats dot_add(Floats a, Floats b, Floats c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b); }
#endif
