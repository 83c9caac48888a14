// FP8 (e4m3) weights, with an fp32 scale for each block of a column's inputs.
//
// Every e4m3 value is also a bf16, so they are decoded to those and run through the float matmul. A block of a panel is
// kPanel scales, and then a step of codes for every two inputs.

// A code's high nibble says what a bf16's high byte is, and its low nibble is the top of the low byte. So a code is
// stored with its nibbles swapped. Zero and the subnormals follow no such rule, and have tables of their own.
// On Zen 4 this is 1.5 times as fast as converting by way of fp16. As in coded.h, vectors are asked for in pairs.
class Fp8Reader {
 public:
  using Format = Bf16Pair;
  static constexpr bool kWholeTicksOnly = true;
  static constexpr int kStepBytes = 2 * kPanel;

  explicit Fp8Reader(const char* codes) : data_(codes) {}

  // Where a column's two codes lie in a step.
  static constexpr Index place(Index column) {
    return 2 * column / kUnitWeights * kUnitWeights + place_in_unit(2 * column % kUnitWeights);
  }

  RINGMILL_INLINE Floats vector(int step, int v) {
    if (v % 2) return (Floats)odd_;
    const Bytes codes = load<Bytes>(data_ + step * kStepBytes + v / 2 * kVectorBytes);
    const Bytes small = (Bytes)((Shorts)codes >> 3) & 15;  // the mantissa, and then the sign
    const auto is_small = (codes & 0x87) == 0;
    const Bytes low = is_small ? lookup(repeat_table(kSmallLow), small) : codes & 0xf0;
    const Bytes high = is_small ? lookup(repeat_table(kSmallHigh), small) : lookup(repeat_table(kHigh), codes & 15);
    odd_ = interleave<1>(low, high);
    return (Floats)interleave<0>(low, high);
  }
  RINGMILL_INLINE void advance(Index steps) { data_ += steps * kStepBytes; }

 private:
  static constexpr std::uint8_t kHigh[16] = {0x3c, 0x3d, 0x3e, 0x3f, 0x40, 0x41, 0x42, 0x43,
                                             0xbc, 0xbd, 0xbe, 0xbf, 0xc0, 0xc1, 0xc2, 0xc3};
  static constexpr std::uint8_t kSmallHigh[16] = {0x00, 0x80, 0x3b, 0xbb, 0x3b, 0xbb, 0x3b, 0xbb,
                                                  0x3c, 0xbc, 0x3c, 0xbc, 0x3c, 0xbc, 0x3c, 0xbc};
  static constexpr std::uint8_t kSmallLow[16] = {0x00, 0x00, 0x00, 0x00, 0x80, 0x80, 0xc0, 0xc0,
                                                 0x00, 0x00, 0x20, 0x20, 0x40, 0x40, 0x60, 0x60};
  const char* data_;
  Bytes odd_{};
};

// The block's length follows from the panel's stride, so every length shares this code.
struct Fp8Weights {
  using Inputs = FloatWeights<Bf16Pair>;
  static constexpr Index kChunk = Inputs::kChunk, kRowBytes = Inputs::kRowBytes, kScaleBytes = kPanel * sizeof(float);
  static constexpr auto prepare = Inputs::prepare;

  // A block is summed from zero, and then scaled and added to those before it.
  static void multiply(Index rows, char* x, const Panel& panel, Section section, float* out,
                       WeightPrefetcher& prefetcher) {
    const Index block = block_of(panel);
    const char* at = panel.data + section.first / block * panel.stride;
    alignas(kCacheLine) float sums[kMostRows * kPanel];
    std::fill_n(out, rows * kPanel, 0.0f);
    for (Index k = section.first; k < section.end; k += block, at += panel.stride) {
      auto* chunk = reinterpret_cast<float*>(x + (k - section.first) / kChunk * rows * kRowBytes);
      const FixedRows<kChunkWords> inputs{chunk + k % kChunk / Bf16Pair::kInputsPerWord};
      Fp8Reader w(at + kScaleBytes);
      prefetcher.request(panel.stride);
      multiply_chunk(rows, inputs, w, block / 2, {sums, kPanel}, false, prefetcher);
      for (int v = 0; v < kPanelVectors; ++v) {
        const Floats scales = load(at + v * kVectorBytes);
        for (Index i = v * kLanes; i < rows * kPanel; i += kPanel)
          store(out + i, mul_add(load(sums + i), scales, load(out + i)));
      }
    }
  }

  static void read_column(const Panel& panel, Index column, float* out) {
    const Index block = block_of(panel);
    for (const char* at = panel.data; at < panel.data + panel.bytes; at += panel.stride) {
      const float scale = load<float>(at + column * sizeof(float));
      Fp8Reader w(at + kScaleBytes);
      for (Index k = 0; k < block; k += 2, w.advance(1)) {
        const int v = column / kLanes;
        const Floats even = w.vector(0, v / 2 * 2);
        const std::uint32_t pair = ((Words)(v % 2 ? w.vector(0, v) : even))[column % kLanes];
        *out++ = from_bf16(pair) * scale;
        *out++ = from_bf16(pair >> 16) * scale;
      }
    }
  }

 private:
  static Index block_of(const Panel& panel) { return (panel.stride - kScaleBytes) / kPanel; }
};

// Packs source[outputs, blocks] into out[panels, blocks]. A source block is a scale, and then its codes.
// The decoder would take e4m3's NaN for 480, so a block that has one gets a scale of NaN.
class PackFp8 final : public Kernel {
 public:
  explicit PackFp8(const Call& call) : Kernel(call), source_(call.tensor("source")), out_(call.tensor("out")) {}

  Index plan(int, int) override { return out_.shape[0]; }

  void run(int, Index panel, const Context&) const override {
    const Index columns = std::min<Index>(kPanel, source_.shape[0] - panel * kPanel);
    const Index pairs = (source_.stride[1] - sizeof(float)) / 2;
    for (Index block = 0; block < source_.shape[1]; ++block) {
      char* to = out_.at(panel, block);
      std::memset(to, 0, out_.stride[1]);
      for (Index column = 0; column < columns; ++column) {
        const char* from = source_.at(panel * kPanel + column, block);
        unsigned carries = 0;  // out of a code's seven low bits, which are all set only in a NaN
        for (Index pair = 0; pair < pairs; ++pair) {
          const auto codes = load<std::uint16_t>(from + sizeof(float) + 2 * pair);
          const std::uint16_t swapped = (codes & 0x0f0f) << 4 | (codes >> 4 & 0x0f0f);
          store(to + Fp8Weights::kScaleBytes + pair * Fp8Reader::kStepBytes + Fp8Reader::place(column), swapped);
          carries |= (codes & 0x7f7f) + 0x101;
        }
        store(to + column * sizeof(float),
              carries & 0x8080 ? std::numeric_limits<float>::quiet_NaN() : load<float>(from));
      }
    }
  }

 private:
  const View source_, out_;
};
