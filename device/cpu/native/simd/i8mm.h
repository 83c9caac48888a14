// NEON with the byte matrix instruction. It multiplies two rows by two columns, eight bytes deep, which is the work of
// two dot products. Its sums are the same exact integers, so a row's bits do not depend on which of them made it.
#include "simd/neon.h"

constexpr int kLeastZippingRows = 4;  // with fewer, zipping the weights costs all that the instruction saves

// Two steps of a vector of columns, with each column's eight bytes together.
struct Squares {
  Bytes left, right;
};
RINGMILL_INLINE Squares zip_steps(Bytes first, Bytes second) {
  return {(Bytes)vzip1q_u32((Words)first, (Words)second), (Bytes)vzip2q_u32((Words)first, (Words)second)};
}

// Each half of `rows` and of `columns` is eight bytes. Each half of `sums` is one row's sums for the two columns.
RINGMILL_INLINE Words multiply_squares(Words rows, Bytes columns, Words sums) {
  asm(".arch armv8.2-a+dotprod+i8mm\n\tsmmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(rows), "w"(columns));
  return sums;
}

// Half kHalf of a, and then that of b. This turns two rows of four sums into two squares, and back.
template <int kHalf>
RINGMILL_INLINE Words join_halves(Words a, Words b) {
  return __builtin_shufflevector(a, b, 2 * kHalf, 2 * kHalf + 1, 2 * kHalf + 4, 2 * kHalf + 5);
}

// sums[r][v] += the dot products of word `step` of inputs(r) with weights(step, v), over all steps. The weights lie as
// they do for dot_bytes, unless kZipped says that they have been through zip_steps. An odd row is paired with itself.
template <int kSteps, bool kZipped, int kRows, int kVectors, class Inputs, class Weights>
RINGMILL_INLINE void add_byte_products(Inputs inputs, Weights weights, Words (&sums)[kRows][kVectors]) {
  static_assert(kSteps % 2 == 0);
  constexpr int kPairs = (kRows + 1) / 2;
  const auto partner = [](int pair) { return 2 * pair + (2 * pair + 1 < kRows); };
  Words left[kPairs][kVectors], right[kPairs][kVectors];
  RINGMILL_UNROLL for (int p = 0; p < kPairs; ++p) {
    RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) {
      left[p][v] = join_halves<0>(sums[2 * p][v], sums[partner(p)][v]);
      right[p][v] = join_halves<1>(sums[2 * p][v], sums[partner(p)][v]);
    }
  }
  RINGMILL_UNROLL for (int step = 0; step < kSteps; step += 2) {
    Words rows[kPairs];
    RINGMILL_UNROLL for (int p = 0; p < kPairs; ++p) {
      rows[p] = vcombine_u32(vld1_u32(inputs(2 * p) + step), vld1_u32(inputs(partner(p)) + step));
    }
    RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Bytes first = weights(step, v), second = weights(step + 1, v);
      const Squares columns = kZipped ? Squares{first, second} : zip_steps(first, second);
      RINGMILL_UNROLL for (int p = 0; p < kPairs; ++p) {
        left[p][v] = multiply_squares(rows[p], columns.left, left[p][v]);
        right[p][v] = multiply_squares(rows[p], columns.right, right[p][v]);
        RINGMILL_IN_REGISTER(left[p][v]);
        RINGMILL_IN_REGISTER(right[p][v]);
      }
    }
  }
  RINGMILL_UNROLL for (int p = 0; p < kPairs; ++p) {
    RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) {
      sums[partner(p)][v] = join_halves<1>(left[p][v], right[p][v]);
      sums[2 * p][v] = join_halves<0>(left[p][v], right[p][v]);
    }
  }
}
