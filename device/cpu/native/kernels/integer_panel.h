// The loop nest under every quantised matmul. A block's sum is an exact integer, and blocks are added up in order, so
// here too every tile shape gives the same bits.
//
// A Decoder describes one block of a panel:
//   InputRow         the activations that a chunk of its blocks multiplies, with their arithmetic
//   kWide            whether its decoded weights use all 8 bits
//   kSteps           its steps, in each of which a lane holds four of its column's weights
//   kBytes           its size, of which the first kScaleBytes are scales
//   weights          decodes a vector of a step to bytes
//   scales           gives a vector of columns' scales, from the block itself or from `unpacked`
//   Decoded          the Decoder for its weights once they are bytes
//   Codes            the Planes that its codes lie in
//   kFusedRows       the most rows in a tile that decodes as it multiplies
#include "kernels/panel.h"

constexpr int kStepsPerByteTick = 8;

// Consecutive blocks of a panel.
struct Blocks {
  const char* data;
  Index count;
  const Floats* unpacked = nullptr;  // [count, kPanelVectors] scales, if the blocks do not hold their own
};

// The Decoder of a buffer that decode_block has filled.
#ifdef RINGMILL_BYTE_MATRIX
template <class Decoded>
struct Buffered : Decoded {
  using Zipped = void;
};
#else
template <class Decoded>
using Buffered = Decoded;
#endif

// sums += a block of x times the block at w, for the vectors of columns from `first` on.
template <class Decoder, int kRows, int kVectors, class Prefetcher>
RINGMILL_INLINE void add_block(const typename Decoder::InputRow* x, const char* w, Index block, int first,
                               Words (&sums)[kRows][kVectors], Prefetcher& prefetcher) {
#ifdef RINGMILL_BYTE_MATRIX
  constexpr bool kZipped = requires { typename Decoder::Zipped; };
  if constexpr (kZipped || kRows >= kLeastZippingRows) {
    RINGMILL_UNROLL for (int step = 0; step < Decoder::kSteps; step += kStepsPerByteTick) prefetcher.tick();
    const auto weights = [&](int step, int v) __attribute__((always_inline)) {
      return Decoder::weights(w, step * kPanelVectors + first + v);
    };
    return add_byte_products<Decoder::kSteps, kZipped>([&](int r) { return x[r][block].steps; }, weights, sums);
  }
#endif
  RINGMILL_UNROLL for (int step = 0; step < Decoder::kSteps; ++step) {
    if (step % kStepsPerByteTick == 0) prefetcher.tick();
    Bytes weights[kVectors];
    RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) weights[v] =
        Decoder::weights(w, step * kPanelVectors + first + v);
    RINGMILL_UNROLL for (int r = 0; r < kRows; ++r) {
      const Bytes input = (Bytes)(Words{} + x[r][block].steps[step]);
      RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = x[r][block].template add<Decoder::kWide>(weights[v], input, sums[r][v]);
        RINGMILL_IN_REGISTER(sums[r][v]);
      }
    }
  }
}

template <class Decoder, int kRows, int kVectors, class Prefetcher>
RINGMILL_INLINE void multiply_block(const typename Decoder::InputRow* x, Blocks blocks, Index block, int first,
                                    Floats (&totals)[kRows][kVectors], Prefetcher& prefetcher) {
  const char* w = blocks.data + block * Decoder::kBytes;
  Words sums[kRows][kVectors];
  RINGMILL_UNROLL for (int r = 0; r < kRows; ++r) {
    RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = Words{} + x[r][block].start;
  }
  add_block<Decoder>(x, w, block, first, sums, prefetcher);
  Floats scales[kVectors];
  RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) scales[v] = Decoder::scales(blocks, block, first + v);
  RINGMILL_UNROLL for (int r = 0; r < kRows; ++r) {
    RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) {
      totals[r][v] = mul_add(x[r][block].template scaled<Decoder::kWide>(sums[r][v]), scales[v], totals[r][v]);
    }
  }
}

// out[kRows, kPanel] += x * w
template <class Decoder, int kRows, class Prefetcher>
__attribute__((noinline)) void multiply_byte_tile(const typename Decoder::InputRow* x, const Blocks& given, float* out,
                                                  Prefetcher& shared_prefetcher) {
  constexpr int kVectors = decoding_vectors(kRows);
  const Blocks w = given;
  Prefetcher prefetcher = shared_prefetcher;
  RINGMILL_UNROLL for (int first = 0; first < kPanelVectors; first += kVectors) {
    Floats totals[kRows][kVectors];
    RINGMILL_UNROLL for (int r = 0; r < kRows; ++r) {
      RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) totals[r][v] = load(out + r * kPanel + (first + v) * kLanes);
    }
    for (Index block = 0; block < w.count; ++block) multiply_block<Decoder>(x, w, block, first, totals, prefetcher);
    RINGMILL_UNROLL for (int r = 0; r < kRows; ++r) {
      RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) store(out + r * kPanel + (first + v) * kLanes, totals[r][v]);
    }
  }
  shared_prefetcher = prefetcher;
}

template <class Decoder, class Prefetcher>
void multiply_byte_tiles(Index rows, const typename Decoder::InputRow* x, const Blocks& w, float* out,
                         Prefetcher& prefetcher) {
  const Tiles tiles(rows, Decoder::kFusedRows);
  prefetcher.spread_over(tiles.passes(decoding_vectors) * w.count * ceil_div(Decoder::kSteps, kStepsPerByteTick));
  tiles.each<Decoder::kFusedRows>(
      [&]<int kRows>(Index row) { multiply_byte_tile<Decoder, kRows>(x + row, w, out + row * kPanel, prefetcher); });
}

template <class Decoder>
void decode_block(const char* block, char* to) {
  std::memcpy(to, block, Decoder::kScaleBytes);
  RINGMILL_UNROLL for (int index = 0; index < Decoder::kSteps * kPanelVectors; ++index) {
    char* at = to + Decoder::kScaleBytes + index * kVectorBytes;
#ifdef RINGMILL_BYTE_MATRIX
    if (index / kPanelVectors % 2) continue;
    const Squares squares = zip_steps(Decoder::weights(block, index), Decoder::weights(block, index + kPanelVectors));
    store(at, squares.left), store(at + kPanelVectors * kVectorBytes, squares.right);
#else
    store(at, Decoder::weights(block, index));
#endif
  }
}

// out[rows, kPanel] += x * w, over at most a chunk. For a few rows the weights are decoded as they are multiplied. For
// more they are decoded once, into a buffer.
template <class Decoder, class Prefetcher>
void multiply_blocks(Index rows, const typename Decoder::InputRow* x, const Blocks& w, float* out,
                     Prefetcher& prefetcher) {
  using Decoded = Buffered<typename Decoder::Decoded>;
  // Codes in a single plane decode so cheaply that two tiles may as well do it twice.
  constexpr int kUnbufferedRows = std::max(Decoder::kFusedRows, Decoder::Codes::kHighBits == 0 ? 8 : 0);
  if (std::is_same_v<Decoder, Decoded> || rows <= kUnbufferedRows) {
    return multiply_byte_tiles<Decoder>(rows, x, w, out, prefetcher);
  }
  alignas(kCacheLine) char decoded[std::extent_v<typename Decoder::InputRow> * Decoded::kBytes];
  for (Index block = 0; block < w.count; ++block) {
    decode_block<Decoder>(w.data + block * Decoder::kBytes, decoded + block * Decoded::kBytes);
  }
  multiply_byte_tiles<Decoded>(rows, x, {decoded, w.count, w.unpacked}, out, prefetcher);
}

// What is added to an 8-bit weight. Most instructions multiply unsigned weights by signed inputs.
#ifdef RINGMILL_BYTE_DOT
constexpr int kWideOffset = kSignedWeights ? 0 : 128;
#else
constexpr int kWideOffset = 128;
#endif

// kVectors vectors of kBits-bit codes, a code to a byte. They are stored as a plane of their low 8, 4 or 2 bits, and
// then a plane of any other bits. In a plane, consecutive vectors share their bytes.
template <int kBits, int kVectors>
struct Planes {
  static constexpr int kLowBits = std::bit_floor(unsigned{kBits}), kHighBits = kBits - kLowBits;
  static constexpr int kHighPlane = kVectors * kVectorBytes * kLowBits / 8,
                       kBytes = kVectors * kVectorBytes * kBits / 8;
  static constexpr std::uint8_t kLowMask = (1 << kLowBits) - 1, kHighMask = (1 << kBits) - 1 - kLowMask;

  static RINGMILL_INLINE Bytes read(const char* planes, int index) {
    const Words shared = load<Words>(planes + index * kLowBits / 8 * kVectorBytes);
    const Bytes low = (Bytes)(shared >> index * kLowBits % 8) & kLowMask;
    if constexpr (kHighBits == 0) return low;
    const Words high = load<Words>(planes + kHighPlane + index * kHighBits / 8 * kVectorBytes);
    const int at = index * kHighBits % 8;
    return low | ((Bytes)(at < kLowBits ? high << (kLowBits - at) : high >> (at - kLowBits)) & kHighMask);
  }

  static void write(const Words* codes, char* planes) {
    std::memset(planes, 0, kBytes);
    for (int index = 0; index < kVectors; ++index) {
      char* low = planes + index * kLowBits / 8 * kVectorBytes;
      store(low, load<Words>(low) | (Words)((Bytes)codes[index] & kLowMask) << index * kLowBits % 8);
      if constexpr (kHighBits > 0) {
        char* high = planes + kHighPlane + index * kHighBits / 8 * kVectorBytes;
        store(high, load<Words>(high) | (Words)((Bytes)codes[index] & kHighMask) >> kLowBits << index * kHighBits % 8);
      }
    }
  }
};
