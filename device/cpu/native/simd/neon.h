constexpr int kLanes = 4;
constexpr int kTileRows = 5, kAccumulators = 20;  // of 32 registers
constexpr int kWholePanelRows = 2, kDecodingRows = 2, kByteTileRows = 4;
constexpr bool kFastLookup = true;
#include "simd/types.h"

RINGMILL_INLINE Floats splat(float value) { return vdupq_n_f32(value); }
RINGMILL_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
RINGMILL_INLINE Words widen(Halves halves) { return vmovl_u16(halves); }
RINGMILL_INLINE Words widen_bytes(const char* from) {
  return widen(vget_low_u16(vmovl_u8(vcreate_u8(load<std::uint32_t>(from)))));
}
RINGMILL_INLINE Ints widen_signed_bytes(const char* from) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<std::uint32_t>(from)))));
}
RINGMILL_INLINE Floats from_halves(Halves halves) { return vcvt_f32_f16((float16x4_t)halves); }
RINGMILL_INLINE Halves to_halves(Floats values) { return (Halves)vcvt_f16_f32(values); }
RINGMILL_INLINE Bytes lookup(Bytes table, Bytes at) { return vqtbl1q_u8(table, at); }

#ifdef RINGMILL_BYTE_DOT
constexpr bool kSignedWeights = true;
// In assembly, because older compilers offer the intrinsic only to a whole file.
RINGMILL_INLINE Words dot_bytes(Bytes w, Bytes x, Words sum) {
  asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(w), "w"(x));
  return sum;
}
#endif
#include "simd/pairs.h"
