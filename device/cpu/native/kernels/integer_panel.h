// The loop nest under every quantised matmul. A block's sum is an exact integer, and blocks are added up in order, so
// here too every tile shape gives the same bits.
using InputRow = InputBlock[kChunkBlocks];

constexpr int kBlockTicks = 2;

constexpr int byte_tile_vectors(int rows) { return tile_vectors(rows <= kDecodingRows ? rows : kTileRows); }

template <class Format, int kRows, int kVectors, class Prefetcher>
RINGMILL_INLINE void multiply_block(const InputRow* x, Index block, const char* w, int first,
                                    Floats (&totals)[kRows][kVectors], Prefetcher& prefetcher) {
  using Product = Dot<Format::kWide>;
  Words sums[kRows][kVectors];
  RINGMILL_UNROLL for (int r = 0; r < kRows; ++r) {
    RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = Words{} + x[r][block].start;
  }
  RINGMILL_UNROLL for (int step = 0; step < kBlockSteps; ++step) {
    if (step % (kBlockSteps / kBlockTicks) == 0) prefetcher.tick();
    Bytes weights[kVectors];
    RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) weights[v] =
        Format::weights(w, step * kPanelVectors + first + v);
    RINGMILL_UNROLL for (int r = 0; r < kRows; ++r) {
      const Bytes input = (Bytes)(Words{} + x[r][block].steps[step]);
      RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = Product::add(weights[v], input, sums[r][v]);
        RINGMILL_IN_REGISTER(sums[r][v]);
      }
    }
  }
  Floats scales[kVectors];
  RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) scales[v] = Format::scales(w, first + v);
  RINGMILL_UNROLL for (int r = 0; r < kRows; ++r) {
    const Floats scale = splat(x[r][block].scale), unbias = splat(x[r][block].unbias);
    RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) {
      totals[r][v] = mul_add(Product::scaled(sums[r][v], scale, unbias), scales[v], totals[r][v]);
    }
  }
}

// out[kRows, kPanel] += x * w
template <class Format, int kRows, class Prefetcher>
__attribute__((noinline)) void multiply_byte_tile(const InputRow* x, const char* w, Index blocks, float* out,
                                                  Prefetcher& shared_prefetcher) {
  constexpr int kVectors = byte_tile_vectors(kRows);
  Prefetcher prefetcher = shared_prefetcher;
  RINGMILL_UNROLL for (int first = 0; first < kPanelVectors; first += kVectors) {
    Floats totals[kRows][kVectors];
    RINGMILL_UNROLL for (int r = 0; r < kRows; ++r) {
      RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) totals[r][v] = load(out + r * kPanel + (first + v) * kLanes);
    }
    for (Index block = 0; block < blocks; ++block) {
      multiply_block<Format>(x, block, w + block * Format::kBytes, first, totals, prefetcher);
    }
    RINGMILL_UNROLL for (int r = 0; r < kRows; ++r) {
      RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) store(out + r * kPanel + (first + v) * kLanes, totals[r][v]);
    }
  }
  shared_prefetcher = prefetcher;
}

template <class Format, class Prefetcher>
void multiply_byte_tiles(Index rows, const InputRow* x, const char* w, Index blocks, float* out,
                         Prefetcher& prefetcher) {
  const Tiles tiles(rows, kByteTileRows);
  prefetcher.spread_over(tiles.passes(byte_tile_vectors) * blocks * kBlockTicks);
  tiles.each<kByteTileRows>([&]<int kRows>(Index row) {
    multiply_byte_tile<Format, kRows>(x + row, w, blocks, out + row * kPanel, prefetcher);
  });
}

template <class Format>
void decode_block(const char* block, char* to) {
  std::memcpy(to, block, Format::kScaleBytes);
  RINGMILL_UNROLL for (int index = 0; index < kBlockVectors; ++index) {
    store(to + Format::kScaleBytes + index * kVectorBytes, Format::weights(block, index));
  }
}

// out[rows, kPanel] += x * w, over at most kChunkBlocks. A single tile decodes the weights as it multiplies. For
// several tiles they are decoded once, into a buffer.
template <class Format, class Prefetcher>
void multiply_blocks(Index rows, const InputRow* x, const char* w, Index blocks, float* out, Prefetcher& prefetcher) {
  if (Format::kWide || rows <= kByteTileRows) return multiply_byte_tiles<Format>(rows, x, w, blocks, out, prefetcher);
  alignas(kCacheLine) char decoded[kChunkBlocks * DecodedBytes::kBytes];
  for (Index block = 0; block < blocks; ++block) {
    decode_block<Format>(w + block * Format::kBytes, decoded + block * DecodedBytes::kBytes);
  }
  multiply_byte_tiles<DecodedBytes>(rows, x, decoded, blocks, out, prefetcher);
}
