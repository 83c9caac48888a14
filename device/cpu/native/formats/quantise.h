// Quantises a checkpoint's rows, source[outputs, K], into the blocks of hadamard.cpp, out[panels, blocks].
//
// Each lane works on one column, and no column's result depends on another's.
template <int kBits>
class Quantise final : public Kernel {
 public:
  explicit Quantise(const Call& call)
      : Kernel(call), source_(call.tensor("source")), out_(call.tensor("out")), tries_(call.integer("tries")) {}

  Index plan(int, int) override { return out_.shape[0]; }

  void run(int, Index panel, const Context&) const override {
    for (Index block = 0; block < out_.shape[1]; ++block) {
      char* out = out_.at(panel, block);
      Words codes[kBlockVectors];
      for (int v = 0; v < kPanelVectors; ++v) {
        Floats values[kBlock];
        read(panel * kPanel + v * kLanes, block * kBlock, values);
        const Floats scale = round_to_bf16(search(values)), inverse = reciprocal(scale);
        store(out + 2 * v * kLanes, __builtin_convertvector((Words)scale >> 16, Halves));
        for (int step = 0; step < kBlockSteps; ++step)
          codes[step * kPanelVectors + v] = codes_of(values + step, inverse);
      }
      Format::Codes::write(codes, out + Format::kScaleBytes);
    }
  }

 private:
  using Format = Hadamard<kBits>;
  using SignedBytes = std::int8_t __attribute__((vector_size(kVectorBytes)));
  static constexpr bool kFitted = kBits <= 4;
  static constexpr auto& kLevels = kFittedLevels[kBits == 4];
  static constexpr int kCount = 1 << kBits;
  static constexpr float kLowest = kFitted ? -32 : -kCount / 2,
                         kHighest = kFitted ? kLevels[(kCount - 1) % 16] - 32 : -kLowest - 1;
  static constexpr float kFirstTry = kFitted ? 0.88f : 1 - 1.2f / (1 << kBits);
  static constexpr float kLastTry = kFitted ? 1.18f : 1 + 2.4f / (1 << kBits);

  static Floats reciprocal(Floats x) { return magnitude(x) > 0x1p-120f ? 1 / x : Floats{}; }

  RINGMILL_INLINE Floats read_some(Index output, Index k) const {
    const Index count = output < source_.shape[0] ? source_.shape[1] - k : 0;
    if (count >= kLanes) {
      const char* from = source_.at(output, k);
      return source_.type == Type::kBf16  ? Bf16::decode(from)
             : source_.type == Type::kF16 ? F16::decode(from)
                                          : load(from);
    }
    Floats some{};
    for (Index i = 0; i < count; ++i) some[i] = read_number(source_.type, source_.at(output, k + i));
    return some;
  }

  // values[k] is input `first + k` of kLanes outputs, after the Hadamard rotation.
  void read(Index output, Index first, Floats* values) const {
    for (int k = 0; k < kBlock; k += kLanes) {
      Floats square[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) square[lane] = read_some(output + lane, first + k) * (1.0f / kBlock);
      transpose(square);
      std::copy_n(square, kLanes, values + k);
    }
    for (int apart = 1; apart < kBlock; apart *= 2) {
      for (int i = 0; i < kBlock / 2; ++i) {
        Floats* pair = values + i + (i & -apart);
        const Floats a = pair[0], b = pair[apart];
        pair[0] = a + b, pair[apart] = a - b;
      }
    }
  }

  // The codes of four vectors, as the four bytes of each lane. Twice a threshold is a whole number, so bytes can be
  // compared, four at a time.
  static RINGMILL_INLINE Words codes_of(const Floats* values, Floats factor) {
    Words bytes{};
    RINGMILL_UNROLL for (int byte = 0; byte < 4; ++byte) {
      const Floats x = smaller(splat(kHighest), larger(splat(kLowest), values[byte * kBlockSteps] * factor));
      const Words whole =
          kFitted ? (Words) __builtin_convertvector(x * 2 + 64, Ints) : (Words)(x + kRounder) + Format::kOffset;
      bytes |= (whole & (kFitted ? 127 : kCount - 1)) << 8 * byte;
    }
    if constexpr (!kFitted) return bytes;
    SignedBytes index{};
    RINGMILL_UNROLL for (int i = 1; i < std::min(kCount, 16); ++i) index -=
        (SignedBytes)bytes > static_cast<std::int8_t>(kLevels[i - 1] + kLevels[i] - 1);
    return (Words)index;
  }

  static RINGMILL_INLINE void nearest(const Floats* values, Floats factor, Floats (&levels)[4]) {
    Words found{};
    if constexpr (kFitted) found = (Words)lookup(repeat_table(kLevels), (Bytes)codes_of(values, factor));
    RINGMILL_UNROLL for (int byte = 0; byte < 4; ++byte) {
      const Floats x = values[byte * kBlockSteps] * factor;
      levels[byte] = kFitted ? __builtin_convertvector((Ints)(found >> 8 * byte & 63), Floats) - 32
                             : smaller(splat(kHighest), larger(splat(kLowest), x)) + kRounder - kRounder;
    }
  }

  static RINGMILL_INLINE Floats dot(const Floats (&a)[4], const Floats (&b)[4]) {
    return mul_add(a[0], b[0], mul_add(a[1], b[1], mul_add(a[2], b[2], a[3] * b[3])));
  }

  // Searches for the block's scale. Each try maps the largest value to a point near one end of the levels, rounds the
  // block, and fits a scale to the result by least squares. The try with the least squared error wins. A NaN or an
  // infinity in the block makes the scale NaN.
  Floats search(const Floats* values) const {
    Floats extreme{};
    for (int k = 0; k < kBlock; ++k) extreme = magnitude(values[k]) > magnitude(extreme) ? values[k] : extreme;
    const Floats unit = reciprocal(extreme);
    Floats best{}, least = splat(kInfinity);
    for (int i = 0; i < 2 * tries_; ++i) {
      const float stretch = tries_ > 1 ? kFirstTry + (kLastTry - kFirstTry) * (i % tries_) / (tries_ - 1) : 1;
      const float top = (i < tries_ ? kLowest : kHighest) * stretch;
      Floats errors{}, error_dot_level{}, squares{};
      for (int step = 0; step < kBlockSteps; ++step) {
        Floats levels[4];
        nearest(values + step, unit * top, levels);
        Floats errors_of[4];
        RINGMILL_UNROLL for (int byte = 0; byte < 4; ++byte) errors_of[byte] =
            values[step + byte * kBlockSteps] * (unit * top) - levels[byte];
        errors += dot(errors_of, errors_of), error_dot_level += dot(errors_of, levels), squares += dot(levels, levels);
      }
      const Floats correction = error_dot_level * reciprocal(squares),
                   error = (errors - error_dot_level * correction) / (top * top);
      best = error < least ? (1 + correction) / top : best;
      least = error < least ? error : least;
    }
    return best * extreme + values[0] * 0.0f;
  }

  const View source_, out_;
  const int tries_;  // at each end of the range
};
