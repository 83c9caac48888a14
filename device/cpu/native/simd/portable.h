constexpr int kLanes = 4;
constexpr int kTileRows = 4;
constexpr int kAccumulators = 8;
#include "simd/types.h"

RINGMILL_INLINE Floats splat(float value) { return Floats{value, value, value, value}; }

// Two roundings, in every kernel alike: without the instruction, a fused multiply-add is a library call.
RINGMILL_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return a * b + c; }

RINGMILL_INLINE Floats from_halves(Halves halves) {
  const Words bits = __builtin_convertvector(halves, Words), magnitude = (bits & 0x7fff) << 13;
  const Words value = magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : (Words)((Floats)magnitude * 0x1p112f);
  return (Floats)(value | (bits & 0x8000) << 16);
}

RINGMILL_INLINE Halves to_halves(Floats values) {
  return Halves{to_half(values[0]), to_half(values[1]), to_half(values[2]), to_half(values[3])};
}
