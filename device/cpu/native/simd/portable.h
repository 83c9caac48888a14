// The constants and vector operations that every instruction set's header supplies, here in plain C++.
constexpr int kLanes = 4;
// A tile is the rows that a matmul multiplies at once, with their sums held in registers.
constexpr int kTileRows = 4;         // the most rows in a float tile
constexpr int kAccumulators = 8;     // the most vectors of sums in a float tile
constexpr int kWholePanelRows = 1;   // the most rows that leave enough registers to decode weights as well
constexpr int kDecodingRows = 1;     // the same, if a tile covers only part of the panel's width at a time
constexpr int kByteTileRows = 4;     // the most rows in an integer tile
constexpr bool kFastLookup = false;  // whether `lookup` is one instruction
#include "simd/types.h"

RINGMILL_INLINE Floats splat(float value) { return Floats{value, value, value, value}; }

// This rounds twice, in all of this set's kernels alike. Without an FMA instruction, rounding once is a library call.
RINGMILL_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return a * b + c; }

RINGMILL_INLINE Words widen(Halves halves) { return __builtin_convertvector(halves, Words); }
RINGMILL_INLINE Words widen_bytes(const char* from) { return __builtin_convertvector(load<LaneBytes>(from), Words); }
RINGMILL_INLINE Ints widen_signed_bytes(const char* from) { return (Ints)(widen_bytes(from) << 24) >> 24; }
RINGMILL_INLINE Floats from_halves(Halves halves) {
  const Words bits = widen(halves), magnitude = (bits & 0x7fff) << 13;
  const Words value = magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : (Words)((Floats)magnitude * 0x1p112f);
  return (Floats)(value | (bits & 0x8000) << 16);
}

RINGMILL_INLINE Halves to_halves(Floats values) {
  return Halves{to_half(values[0]), to_half(values[1]), to_half(values[2]), to_half(values[3])};
}

// Returns table[at[i]] for each byte i. `table` comes from repeat_table, and every index is below 16.
__attribute__((noinline)) inline Bytes lookup(Bytes table, Bytes at) {
  for (int i = 0; i < kVectorBytes; ++i) at[i] = table[at[i]];
  return at;
}

// pair_products multiplies unsigned weight bytes by signed input bytes, and adds neighbouring products into 16 bits.
// pair_sums adds neighbouring 16-bit sums, each times its factor, into 32 bits. A set with a byte dot product
// instruction defines RINGMILL_BYTE_DOT, and supplies dot_bytes instead of pair_products.
#include "simd/pairs.h"
