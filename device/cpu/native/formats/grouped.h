// Weights that a file has already quantised: GGUF's types, MXFP4, GPTQ and AWQ. Their values are kept. Each is one kind
// of codes with one kind of scales, and only the codes reach the inner loop.
//
// A panel is stored chunk by chunk: the headers of the chunk's blocks, and then the codes of its groups.

// The decoder of a group of kBits-bit codes. kernels/integer_panel.h says what a decoder provides.
template <int kBits, int kInputs, bool kAllEightBits>
struct GroupCodes {
  static constexpr int kGroup = kInputs, kSteps = kGroup / 4, kScaleBytes = 0;
  static constexpr bool kWide = kAllEightBits;
  using InputRow = InputGroup<kGroup>[kGroupedChunk / kGroup];
  using Codes = Planes<kBits, kSteps * kPanelVectors>;
  using Decoded = GroupCodes<8, kGroup, kWide>;
  // Without a byte dot product, fusing over four rows gains little, and each tile height takes time to compile.
  static constexpr int kBytes = Codes::kBytes, kFusedRows = kBits == 8 || !kScaledHalves ? kByteTileRows : 4;

  static RINGMILL_INLINE Floats scales(Blocks blocks, Index group, int v) {
    return blocks.unpacked[group * kPanelVectors + v];
  }
  static RINGMILL_INLINE Bytes weights(const char* group, int index) { return Codes::read(group, index); }
};

// Codes that a Decoder reads where they lie. kFlipped is the bit, if any, that makes a stored code signed.
template <class GroupDecoder, std::uint8_t kFlipped = 0>
struct DirectCodes {
  using Decoder = GroupDecoder;
  static constexpr int kBytes = Decoder::kBytes;  // of a group

  // Gives the Decoder a chunk's codes, and has `ahead` bytes prefetched.
  struct Reader {
    Reader(const char* codes, Index, const char*, Index ahead, WeightPrefetcher& prefetcher) : data(codes) {
      prefetcher.request(ahead);
    }
    const char* data;
  };

  // A source block has a byte for each code.
  static void pack(const char* block, Index stride, Index columns, int groups, char* to) {
    for (int group = 0; group < groups; ++group, to += kBytes) {
      Words codes[Decoder::kSteps * kPanelVectors] = {};
      auto* pairs = reinterpret_cast<std::uint16_t*>(codes);
      const char* from = block + group * Decoder::kGroup;
      for (Index column = 0; column < columns; ++column, from += stride) {
        for (int pair = 0; pair < 2 * Decoder::kSteps; ++pair) {
          const auto two = load<std::uint16_t>(from + grouped_input(Decoder::kGroup, pair / 2, pair % 2 * 2));
          pairs[(pair / 2 * kPanel + column) * 2 + pair % 2] = two ^ kFlipped * 0x101;
        }
      }
      Decoder::Codes::write(codes, to);
    }
  }
};

// A code stands for itself minus kMiddle. A decoded weight is that level plus kCentre.
template <int kBits, int kGroup = 32>
struct PlainCodes : DirectCodes<GroupCodes<kBits, kGroup, kBits == 8>, kBits == 8 ? 128 - kWideOffset : 0> {
  static constexpr int kMiddle = 1 << (kBits - 1), kCentre = kBits == 8 ? kWideOffset : kMiddle;
  static_assert(kBits == 8 || kMiddle * 127 * kGroup / 2 <= 32767, "half a group's sum must fit 16 bits");
};

struct NonLinearLevels {
  static constexpr bool kWide = true;
  static constexpr std::int8_t kLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
};

struct Fp4Levels {
  static constexpr bool kWide = false;
  static constexpr std::int8_t kLevels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
};

template <class Levels, int kGroup>
struct TableDecoder : GroupCodes<4, kGroup, Levels::kWide> {
  static constexpr std::uint8_t kCentre = Levels::kWide ? kWideOffset : 16;

  static RINGMILL_INLINE Bytes weights(const char* group, int index) {
    const Bytes table = repeat_table(reinterpret_cast<const std::uint8_t*>(Levels::kLevels)) + kCentre;
    return lookup(table, TableDecoder::Codes::read(group, index));
  }
};

// A code is an index into 16 levels.
template <class Levels, int kGroup = 32>
struct TableCodes : DirectCodes<TableDecoder<Levels, kGroup>> {
  static constexpr int kCentre = TableDecoder<Levels, kGroup>::kCentre;
};

template <int kGroup, bool kWide, int kCentre>
void prepare_groups(const float* x, Index count, char* row) {
  auto* group = reinterpret_cast<InputGroup<kGroup>*>(row);
  for (Index k = 0; k < count; k += kGroup) (group++)->template fill<kWide>(x + k, kCentre);
}

// out[kRows, kPanel] += each group's offsets times the sum of its activations.
template <int kRows, class InputRow>
RINGMILL_INLINE void add_tile_offsets(const InputRow* x, Index groups, const Floats* offsets, float* out) {
  Floats totals[kRows * kPanelVectors];
  RINGMILL_UNROLL for (int i = 0; i < kRows * kPanelVectors; ++i) totals[i] = load(out + i * kLanes);
  for (Index group = 0; group < groups; ++group, offsets += kPanelVectors) {
    RINGMILL_UNROLL for (int i = 0; i < kRows * kPanelVectors; ++i) {
      totals[i] = mul_add(splat(x[i / kPanelVectors][group].total), offsets[i % kPanelVectors], totals[i]);
    }
  }
  RINGMILL_UNROLL for (int i = 0; i < kRows * kPanelVectors; ++i) store(out + i * kLanes, totals[i]);
}

// Each sum is a chain of multiply-adds, so several rows go side by side.
template <class InputRow>
__attribute__((noinline)) void add_offsets(Index rows, const InputRow* x, Index groups, const Floats* offsets,
                                           float* out) {
  constexpr int kMost = std::max(8 / kPanelVectors, 1);
  Tiles(rows, kMost).each<kMost>([&]<int kRows>(Index row) {
    add_tile_offsets<kRows>(x + row, groups, offsets, out + row * kPanel);
  });
}

template <class Codes, class Scales>
struct GroupedWeights {
  using Decoder = typename Codes::Decoder;
  using InputRow = typename Decoder::InputRow;
  using Reader = typename Codes::Reader;
  static constexpr Index kChunk = kGroupedChunk, kRowBytes = sizeof(InputRow), kGroup = Decoder::kGroup;
  static constexpr auto prepare = prepare_groups<kGroup, Decoder::kWide, Codes::kCentre>;

  // Where the parts of a chunk lie, in bytes from the start of its panel.
  struct Chunk {
    Index groups, headers, codes, end;

    Chunk(Index first, Index depth)
        : groups(std::min(kChunk, depth - first) / kGroup),
          headers(first / kGroup / Scales::kGroups * Scales::kBytes + first / kGroup * Codes::kBytes),
          codes(headers + groups / Scales::kGroups * Scales::kBytes),
          end(codes + groups * Codes::kBytes) {}
  };

  static void multiply(Index rows, char* x, const Panel& panel, Section section, float* out,
                       WeightPrefetcher& prefetcher) {
    std::fill_n(out, rows * kPanel, 0.0f);
    for (Index first = section.first; first < section.end; first += kChunk, x += rows * kRowBytes) {
      const Chunk chunk(first, panel.depth);
      const auto* inputs = reinterpret_cast<const InputRow*>(x);
      Unpacked unpacked;
      unpacked.read(panel.data + chunk.headers, chunk.groups);
      if (Scales::kOffsets) add_offsets(rows, inputs, chunk.groups, unpacked.offsets, out);
      const Reader codes(panel.data + chunk.codes, chunk.groups, panel.codebook, chunk.end - chunk.headers, prefetcher);
      multiply_blocks<Decoder>(rows, inputs, {codes.data, chunk.groups, unpacked.scales}, out, prefetcher);
    }
  }

  static void read_column(const Panel& panel, Index column, float* out) {
    WeightPrefetcher idle(nullptr, nullptr);
    for (Index first = 0; first < panel.depth; first += kChunk) {
      const Chunk chunk(first, panel.depth);
      Unpacked unpacked;
      unpacked.read(panel.data + chunk.headers, chunk.groups);
      const Reader codes(panel.data + chunk.codes, chunk.groups, panel.codebook, 0, idle);
      for (Index group = 0; group < chunk.groups; ++group, out += kGroup) {
        const Index at = group * kPanelVectors + column / kLanes, lane = column % kLanes;
        const float scale = unpacked.scales[at][lane], offset = Scales::kOffsets ? unpacked.offsets[at][lane] : 0;
        for (int step = 0; step < Decoder::kSteps; ++step) {
          const Bytes weights =
              Decoder::weights(codes.data + group * Decoder::kBytes, step * kPanelVectors + column / kLanes);
          for (int byte = 0; byte < 4; ++byte) {
            const auto level = static_cast<std::int8_t>(weights[lane * 4 + byte] - Codes::kCentre);
            out[grouped_input(kGroup, step, byte)] = scale * level + offset;
          }
        }
      }
    }
  }

 private:
  // A chunk's scales and offsets as floats, [groups, kPanelVectors]. A weight is scale * level + offset.
  struct Unpacked {
    Floats scales[kChunk / kGroup * kPanelVectors], offsets[kChunk / kGroup * kPanelVectors];

    __attribute__((noinline)) void read(const char* __restrict header, Index groups) {
      for (Index first = 0; first < groups; first += Scales::kGroups, header += Scales::kBytes) {
        for (int v = 0; v < kPanelVectors; ++v) {
          const Scales stored{{header, v * kLanes}};
          RINGMILL_UNROLL for (int group = 0; group < Scales::kGroups; ++group) {
            const Index at = (first + group) * kPanelVectors + v;
            scales[at] = stored.scale(group);
            if constexpr (Scales::kOffsets)
              offsets[at] = mul_add(scales[at], splat(Codes::kMiddle), stored.offset(group));
          }
        }
      }
    }
  };
};

// Packs source[outputs, blocks] into out[panels, blocks]. A source block is a column's header, and then its codes.
template <class Codes, class Scales>
class PackGrouped : public Kernel {
 public:
  explicit PackGrouped(const Call& call) : Kernel(call), source_(call.tensor("source")), out_(call.tensor("out")) {}

  Index plan(int, int) override { return out_.shape[0]; }

  void run(int, Index panel, const Context&) const override {
    const Index columns = std::min<Index>(kPanel, source_.shape[0] - panel * kPanel),
                depth = source_.shape[1] * kBlockInputs;
    for (Index first = 0; first < depth; first += kBlockInputs) {
      const typename GroupedWeights<Codes, Scales>::Chunk chunk(first / kGroupedChunk * kGroupedChunk, depth);
      const Index block = first % kGroupedChunk / kBlockInputs;
      const char* from = source_.at(panel * kPanel, first / kBlockInputs);
      transpose_header(from, columns, out_.at(panel) + chunk.headers + block * Scales::kBytes);
      Codes::pack(from + Scales::kColumnBytes, source_.stride[0], columns, Scales::kGroups,
                  out_.at(panel) + chunk.codes + block * Scales::kGroups * Codes::kBytes);
    }
  }

 protected:
  using Decoder = typename Codes::Decoder;
  static constexpr Index kBlockInputs = Scales::kGroups * Decoder::kGroup;

  void transpose_header(const char* from, Index columns, char* to) const {
    constexpr int kSize = Scales::kWideBytes, kWideBytes = Scales::kWides * kSize;
    std::memset(to, 0, Scales::kBytes);
    for (Index column = 0; column < columns; ++column, from += source_.stride[0]) {
      for (int at = 0; at < kWideBytes; at += kSize) std::memcpy(to + at * kPanel + column * kSize, from + at, kSize);
      for (int at = kWideBytes; at < Scales::kColumnBytes; ++at) to[at * kPanel + column] = from[at];
    }
  }

  const View source_, out_;
};
