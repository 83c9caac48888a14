// The decoder of q4, q5, q6 and q8. kernels/integers.h describes the blocks, and what a decoder provides.

// The sixteen values of a 4-bit weight, plus 32. Rotated blocks are nearly Gaussian, so the levels are fitted to a
// Gaussian with Lloyd's algorithm. The rounding error is 0.082 of the weights' RMS, against 0.090 for even levels.
constexpr std::uint8_t kFourBitLevels[16] = {0, 7, 13, 17, 21, 24, 27, 30, 33, 35, 38, 41, 44, 48, 52, 58};

// A stored block is a bf16 scale for each column and then the weights: whole bytes, or else a plane of their low 4 bits
// and a plane of the rest. A decoded weight is its value plus kOffset.
template <int kWidth>
struct Hadamard {
  static constexpr int kBits = kWidth, kOffset = kBits == 8 ? kWideOffset : kBits == 5 ? 16 : 32;
  static constexpr int kScaleBytes = 2 * kPanel, kBytes = kScaleBytes + kBlock * kPanel * kBits / 8;
  static constexpr int kHighBits = kBits - 4, kHighPlane = kScaleBytes + kBlock * kPanel / 2;
  static constexpr bool kWide = kBits == 8;

  static RINGMILL_INLINE Floats scales(const char* block, int v) { return Bf16::decode(block + 2 * v * kLanes); }

  static RINGMILL_INLINE Bytes weights(const char* block, int index) {
    if constexpr (kWide) return load<Bytes>(block + kScaleBytes + index * kVectorBytes);
    const Bytes low = (Bytes)(load<Words>(block + kScaleBytes + index / 2 * kVectorBytes) >> index % 2 * 4) & 15;
    if constexpr (kBits == 4) {
      return lookup(repeat_table(kFourBitLevels), low);
    } else {
      const Words plane = load<Words>(block + kHighPlane + index * kHighBits / 8 * kVectorBytes);
      const int at = index * kHighBits % 8;
      return low | ((Bytes)(at < 4 ? plane << (4 - at) : plane >> (at - 4)) & std::uint8_t{(1 << kBits) - 16});
    }
  }
};
