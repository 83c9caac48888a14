// The arithmetic of q3 to q8, and of the 8-bit activations that they multiply. device/formats/hadamard.py is
// the readable definition.
//
// K is cut into blocks of 64. Each block of weights and each block of activations gets a Hadamard rotation. That leaves
// their dot product unchanged, but spreads an outlier over its whole block, so that one scale suits all 64 values.
//
// A block of a panel is 16 steps. In step s, a lane holds four bytes: its column's weights s, s + 16, s + 32, s + 48.
constexpr int kBlock = 64, kBlockSteps = kBlock / 4;
constexpr int kBlockVectors = kBlockSteps * kPanelVectors;
constexpr int kChunkBlocks = 8;

#ifdef RINGMILL_BYTE_DOT
template <bool kWide>
struct Dot {
  static constexpr bool kShortPairs = false, kShortSums = false;
  static RINGMILL_INLINE Words add(Bytes w, Bytes x, Words sum) { return dot_bytes(w, x, sum); }

  // The integer sum starts from the bits of kRounder. Read as a float it is then kRounder plus the true sum, which
  // saves a conversion. `unbias` takes kRounder out again.
  static constexpr std::uint32_t kZero = std::bit_cast<std::uint32_t>(kRounder);
  static RINGMILL_INLINE Floats scaled(Words sum, Floats scale, Floats unbias) {
    return mul_add((Floats)sum, scale, unbias);
  }
};
#else
// Without a dot product instruction, neighbouring products are added in 16 bits, which must not overflow.
// InputBlock::fill scales the activations to make sure of that, in one of two ways:
//   kShortPairs  8-bit weights. The magnitudes of two neighbouring activations add up to at most 127.
//   kShortSums   Narrower weights. The sums stay in 16 bits for a whole block, which saves a third of the instructions.
template <bool kWide>
struct Dot {
  static constexpr bool kShortPairs = kWide, kShortSums = !kWide;
  static RINGMILL_INLINE Words add(Bytes w, Bytes x, Words sum) {
    return kWide ? sum + pair_sums(pair_products(w, x)) : (Words)((Shorts)sum + pair_products(w, x));
  }

  static constexpr std::uint32_t kZero = 0;
  static RINGMILL_INLINE Floats scaled(Words sum, Floats scale, Floats) {
    return __builtin_convertvector((Ints)(kWide ? sum : pair_sums((Shorts)sum)), Floats) * scale;
  }
};
#endif

// Multiplies by the 64 x 64 Hadamard matrix. Doing so twice gives the original values times 64.
RINGMILL_INLINE void hadamard_rotate(Floats (&values)[kBlock / kLanes]) {
  RINGMILL_UNROLL for (Floats& each : values) each = butterflies(each);
  RINGMILL_UNROLL for (int apart = 1; apart < kBlock / kLanes; apart *= 2) {
    RINGMILL_UNROLL for (int i = 0; i < kBlock / kLanes; ++i) {
      if (i & apart) continue;
      const Floats a = values[i], b = values[i + apart];
      values[i] = a + b, values[i + apart] = a - b;
    }
  }
}

// One block of one row of activations, rotated and quantised to 8 bits.
struct InputBlock {
  std::uint32_t steps[kBlockSteps];
  std::uint32_t start;  // the sums' first value, which cancels the kOffset that is added to every weight
  float scale;
  float unbias;  // -kRounder * scale, which is exact because the scale's last two bits are zero

  template <bool kWide>
  static RINGMILL_INLINE Words add(Bytes w, Bytes x, Words sum) {
    return Dot<kWide>::add(w, x, sum);
  }
  template <bool kWide>
  RINGMILL_INLINE Floats scaled(Words sum) const {
    return Dot<kWide>::scaled(sum, splat(scale), splat(unbias));
  }

  template <class Format>
  RINGMILL_INLINE void fill(const float* x, Index count) {
    using Product = Dot<Format::kWide>;
    constexpr int kVectors = kBlock / kLanes, kQuarter = kVectors / 4;
    Floats values[kVectors], peaks{}, masses[2] = {};
    RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) {
      values[v] = v * kLanes < count ? load_some(x + v * kLanes, count - v * kLanes) : Floats{};
    }
    hadamard_rotate(values);
    RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) {
      peaks = larger(peaks, magnitude(values[v]) + magnitude(Product::kShortPairs ? values[v ^ kQuarter] : Floats{}));
      masses[v / (kVectors / 2)] += magnitude(values[v]);
    }
    float step = max_lanes(peaks) * (1.0f / 127);
    if constexpr (Product::kShortSums) {
      // Each half of the block is added into one 16-bit sum, which must not overflow even with the largest weights.
      // The margin of 17 covers rounding, which can add 0.5 to each of the half's 32 magnitudes.
      const float mass = std::max(sum_lanes(masses[0]), sum_lanes(masses[1]));
      step = std::max(step, mass * (1.0f / (32767 / Format::kOffset - 17)));
    }
    scale = step = std::bit_cast<float>(std::bit_cast<std::uint32_t>(std::max(step, 0x1p-100f)) & ~3u);
    unbias = -kRounder * step;

    const Floats inverse = splat(1 / step);
    Words totals{};
    RINGMILL_UNROLL for (int v = 0; v < kQuarter; ++v) {
      Words word{};
      RINGMILL_UNROLL for (int byte = 0; byte < 4; ++byte) {
        const Words code =
            (Words)mul_add(values[byte * kQuarter + v], inverse, splat(kRounder)) - (Words)splat(kRounder);
        word |= (code & 0xff) << 8 * byte;
        totals += Product::kShortSums && byte >= 2 ? code << 16 : code;
      }
      store(steps + v * kLanes, word);
    }
    start = Product::kZero - sum_lanes(totals) * Format::kOffset;
    if constexpr (Product::kShortSums) start += (start & 0x8000) << 1;  // a negative low half borrowed from the high
  }
};
