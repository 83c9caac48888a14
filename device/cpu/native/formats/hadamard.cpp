// The decoder of q3 to q8. rotated_inputs.h describes the blocks, and kernels/integer_panel.h what a decoder
// provides.
#include "kernels/weights.h"
#include "kernels/integer_panel.h"
#include "formats/rotated_inputs.h"

// The values of a weight of 3 and of 4 bits, plus 32. Rotated blocks are nearly Gaussian, so the levels are fitted to a
// Gaussian with Lloyd's algorithm.
constexpr std::uint8_t kFittedLevels[2][16] = {{0, 12, 20, 27, 33, 39, 46, 56},
                                               {0, 7, 13, 17, 21, 24, 27, 30, 33, 35, 38, 41, 44, 48, 52, 58}};

// A block is a bf16 scale for each column, and then kWidth bits for each weight.
template <int kWidth>
struct ScaledBlock {
  using InputRow = InputBlock[kChunkBlocks];
  using Codes = Planes<kWidth, kBlockVectors>;
  static constexpr int kSteps = kBlockSteps, kFusedRows = kByteTileRows;
  static constexpr int kScaleBytes = 2 * kPanel, kBytes = kScaleBytes + Codes::kBytes;

  static RINGMILL_INLINE Floats scales(Blocks blocks, Index block, int v) {
    return Bf16::decode(blocks.data + block * kBytes + 2 * v * kLanes);
  }
  static RINGMILL_INLINE Bytes weights(const char* block, int index) { return Codes::read(block + kScaleBytes, index); }
};

struct DecodedBlock : ScaledBlock<8> {
  static constexpr bool kWide = false;
};

// A decoded weight is its value plus kOffset.
template <int kBits>
struct Hadamard : ScaledBlock<kBits> {
  using Decoded = std::conditional_t<kBits == 8, Hadamard, DecodedBlock>;
  static constexpr int kOffset = kBits == 8 ? kWideOffset : kBits == 5 ? 16 : 32;
  static constexpr bool kWide = kBits == 8;

  static RINGMILL_INLINE Bytes weights(const char* block, int index) {
    const Bytes codes = ScaledBlock<kBits>::weights(block, index);
    return kBits <= 4 ? lookup(repeat_table(kFittedLevels[kBits == 4]), codes) : codes;
  }
};

template <int kBits>
struct HadamardWeights {
  using Format = Hadamard<kBits>;
  using InputRow = typename Format::InputRow;
  static constexpr Index kChunk = kChunkBlocks * kBlock, kRowBytes = sizeof(InputRow);

  static void prepare(const float* x, Index count, char* row) {
    auto* block = reinterpret_cast<InputBlock*>(row);
    for (; count >= kBlock; count -= kBlock, x += kBlock) (block++)->fill<Format>(x, kBlock);
    if (count > 0) block->fill<Format>(x, count);
  }

  static void multiply(Index rows, char* x, const Panel& panel, Section section, float* out,
                       WeightPrefetcher& prefetcher) {
    std::fill_n(out, rows * kPanel, 0.0f);
    const Index blocks = ceil_div(section.end, kBlock);
    for (Index done = section.first / kBlock; done < blocks; done += kChunkBlocks, x += rows * kRowBytes) {
      const Index now = std::min<Index>(kChunkBlocks, blocks - done);
      prefetcher.request(now * Format::kBytes);
      multiply_blocks<Format>(rows, reinterpret_cast<InputRow*>(x), {panel.data + done * Format::kBytes, now}, out,
                              prefetcher);
    }
  }

  static void read_column(const Panel& panel, Index column, float* out) {
    for (Index first = 0; first < panel.depth; first += kBlock) {
      const char* block = panel.data + first / kBlock * Format::kBytes;
      const float scale = read_number(Type::kBf16, block + 2 * column);
      Floats values[kBlock / kLanes];
      for (int step = 0; step < kBlockSteps; ++step) {
        const Bytes codes = Format::weights(block, step * kPanelVectors + column / kLanes);
        for (int byte = 0; byte < 4; ++byte) {
          const auto value = static_cast<std::int8_t>(codes[column % kLanes * 4 + byte] - Format::kOffset);
          reinterpret_cast<float*>(values)[byte * kBlockSteps + step] = value * scale;
        }
      }
      hadamard_rotate(values);
      std::memcpy(out + first, values, std::min<Index>(kBlock, panel.depth - first) * sizeof(float));
    }
  }
};

#include "formats/quantise.h"

constexpr Entry kEntries[] = {
    weight_format<HadamardWeights<3>, Quantise<3>>("q3"), weight_format<HadamardWeights<4>, Quantise<4>>("q4"),
    weight_format<HadamardWeights<5>, Quantise<5>>("q5"), weight_format<HadamardWeights<6>, Quantise<6>>("q6"),
    weight_format<HadamardWeights<8>, Quantise<8>>("q8"),
};
