// The activations that grouped weights multiply. A file fixes those weights, so there is no rotation to tame an
// outlier. Instead each group of 16 or 32 activations is rounded to 8 bits with a scale of its own.
//
// In step s, a lane holds inputs 2s and 2s + 1 of the group's first half, and then the same two of its second half.
// Without a dot product instruction, each of those pairs is summed in 16 bits, and widening the two sums multiplies
// each by a factor at no cost. So there each half gets its own scale, which is the group's times a whole number.
constexpr int kGroupedChunk = 512;  // inputs

#ifdef RINGMILL_BYTE_DOT
constexpr bool kScaledHalves = false;
#else
constexpr bool kScaledHalves = true;
#endif

// Which of a group's inputs is byte `byte` of a lane in step `step`.
constexpr int grouped_input(int group, int step, int byte) { return byte / 2 * (group / 2) + 2 * step + byte % 2; }

// Gives every element of `values` the combination of all those in its run of kSpan. Runs of kApart have theirs already.
template <int kSpan, int kApart = 1, int kCount, class Combine>
RINGMILL_INLINE void combine_runs(Ints (&values)[kCount], Combine combine) {
  if constexpr (kApart < kSpan) {
    Ints others[kCount];
    RINGMILL_UNROLL for (int v = 0; v < kCount; ++v) others[v] =
        swap_lanes<kApart % kLanes>(values[v ^ kApart / kLanes]);
    RINGMILL_UNROLL for (int v = 0; v < kCount; ++v) values[v] = combine(values[v], others[v]);
    combine_runs<kSpan, 2 * kApart>(values, combine);
  }
}

struct Larger {
  RINGMILL_INLINE Ints operator()(Ints a, Ints b) const { return a > b ? a : b; }
};
struct Sum {
  RINGMILL_INLINE Ints operator()(Ints a, Ints b) const { return (Ints)((Words)a + (Words)b); }
};

template <int kGroup>
struct InputGroup {
  std::uint32_t steps[kGroup / 4];
  std::uint32_t start;    // the sums' first value, which cancels the centre that is added to every weight
  std::uint32_t factors;  // of the two halves, 16 bits each
  float scale;
  float total;  // of the rounded activations, which is what a group's offset multiplies

#ifdef RINGMILL_BYTE_DOT
  template <bool kWide>
  RINGMILL_INLINE Words add(Bytes w, Bytes x, Words sum) const {
    return dot_bytes(w, x, sum);
  }
  template <bool kWide>
  RINGMILL_INLINE Floats scaled(Words sum) const {
    return __builtin_convertvector((Ints)sum, Floats) * scale;
  }
#else
  // Narrow weights keep a whole group's sums in 16 bits. They may wrap on the way, since their true values fit.
  template <bool kWide>
  RINGMILL_INLINE Words add(Bytes w, Bytes x, Words sum) const {
    return kWide ? sum + widened(pair_products(w, x)) : (Words)((Shorts)sum + pair_products(w, x));
  }
  template <bool kWide>
  RINGMILL_INLINE Floats scaled(Words sum) const {
    return __builtin_convertvector((Ints)(kWide ? sum : widened((Shorts)sum)), Floats) * scale;
  }
  RINGMILL_INLINE Words widened(Shorts sums) const { return pair_sums(sums, (Shorts)(Words{} + factors)); }
#endif

  template <bool kWide>
  RINGMILL_INLINE void fill(const float* x, std::uint32_t centre) {
    constexpr int kVectors = kGroup / kLanes, kHalf = kGroup / 2, kLast = kVectors - 1;
    constexpr float kMostFactor = kScaledHalves ? 256 : 1;
    // Magnitudes are compared as integers, so that a NaN wins and reaches the scale.
    Ints half_peaks[kVectors], peaks[kVectors], sums[kVectors];
    RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats values = load(x + v * kLanes);
      // With 8-bit weights, the sum of a pair's products fits 16 bits only if the pair's own sum fits 8.
      const Floats pairs = kWide && kScaledHalves ? values + swap_lanes<1>(values) : splat(0x1p-100f);
      half_peaks[v] = Larger()((Ints)magnitude(values), (Ints)magnitude(pairs));
    }
    combine_runs<kHalf>(half_peaks, Larger());
    std::copy_n(half_peaks, kVectors, peaks);
    combine_runs<kGroup, kHalf>(peaks, Larger());
    const Floats unit = (Floats)Larger()(peaks[0], (Ints)splat(0x1p-100f)) * (1 / (127 * kMostFactor));

    std::int8_t codes[kGroup];
    Words multiples[kVectors];
    RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats needed =
          kScaledHalves ? larger(splat(1), (Floats)half_peaks[v] / (unit * 127) + 0.499f) : splat(1);  // rounds up
      const Floats factor = needed + kRounder, rounded = load(x + v * kLanes) / ((factor - kRounder) * unit) + kRounder;
      multiples[v] = (Words)factor & 0xffff;
      sums[v] = (Ints)((Words)rounded - (Words)splat(kRounder));
      store(codes + v * kLanes, __builtin_convertvector(sums[v], LaneBytes));
    }
    RINGMILL_UNROLL for (int step = 0; step < kGroup / 4; ++step) {
      steps[step] = load<std::uint16_t>(codes + grouped_input(kGroup, step, 0)) |
                    std::uint32_t{load<std::uint16_t>(codes + grouped_input(kGroup, step, 2))} << 16;
    }
    combine_runs<kHalf>(sums, Sum());
    const std::uint32_t low = sums[0][0], high = sums[kLast][kLanes - 1];
    const std::uint32_t weighted = low * multiples[0][0] + high * multiples[kLast][kLanes - 1];
    factors = multiples[0][0] | multiples[kLast][kLanes - 1] << 16;
    start = kScaledHalves && !kWide ? (-low * centre & 0xffff) | -high * centre << 16 : -weighted * centre;
    scale = unit[0], total = static_cast<std::int32_t>(weighted) * scale;
  }
};
