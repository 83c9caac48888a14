// The vocabulary that an instruction set supplies, in plain C++.
constexpr int kLanes = 4;
constexpr int kTileRows = 4, kAccumulators = 8;  // a float tile's rows, and its sums in vectors
constexpr int kDecodingRows = 1;                 // rows that leave enough registers to decode weights beside their sums
constexpr int kByteTileRows = 4;                 // an integer tile's rows
constexpr bool kFastLookup = false;
#include "simd/types.h"

RINGMILL_INLINE Floats splat(float value) { return Floats{value, value, value, value}; }

// Two roundings, in every kernel alike: without the instruction, a fused multiply-add is a library call.
RINGMILL_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return a * b + c; }

RINGMILL_INLINE Words widen(Halves halves) { return __builtin_convertvector(halves, Words); }
RINGMILL_INLINE Floats from_halves(Halves halves) {
  const Words bits = widen(halves), magnitude = (bits & 0x7fff) << 13;
  const Words value = magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : (Words)((Floats)magnitude * 0x1p112f);
  return (Floats)(value | (bits & 0x8000) << 16);
}

RINGMILL_INLINE Halves to_halves(Floats values) {
  return Halves{to_half(values[0]), to_half(values[1]), to_half(values[2]), to_half(values[3])};
}

// `table` holds its 16 entries over and over, and `at` is below 16.
__attribute__((noinline)) inline Bytes lookup(Bytes table, Bytes at) {
  for (int i = 0; i < kVectorBytes; ++i) at[i] = table[at[i]];
  return at;
}

// Unsigned weights times signed inputs, with neighbours added; and neighbouring 16-bit sums added into 32 bits. A set
// with a byte dot product defines RINGMILL_BYTE_DOT, and supplies dot_bytes instead.
#include "simd/pairs.h"
