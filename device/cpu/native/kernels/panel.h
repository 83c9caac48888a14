// The loop nest under every matmul and under attention: some rows times one panel.
//
// Lanes are output columns and each adds up K in order, so every tile shape does the same arithmetic for an element.
// That is why a row's result does not depend on how many rows run beside it.
struct Panel {
  const char* data;
  Index stride;  // bytes from one step to the next
  Index steps;
  const char* ahead;  // as many bytes as this panel holds are prefetched from here, evenly over the work
};

struct Rows {
  float* data;
  Index stride;  // in floats

  float* operator[](Index row) const { return data + row * stride; }
  Rows from(Index row, Index column = 0) const { return {data + row * stride + column, stride}; }
};

constexpr int kPanelVectors = kPanel / kLanes;

// The widest slice of a panel whose sums fit the registers.
constexpr int tile_vectors(int rows) {
  int vectors = kPanelVectors;
  while (vectors * rows > kAccumulators) vectors /= 2;
  return vectors;
}

constexpr Index passes_over_panel(Index rows) {
  const int rest = rows % kTileRows;
  return rows / kTileRows * (kPanelVectors / tile_vectors(kTileRows)) + (rest ? kPanelVectors / tile_vectors(rest) : 0);
}

template <class Format, int kRows>
void multiply_tile(Rows x, Panel& panel, Index ahead_per_step, Rows out, bool resume) {
  constexpr int kVectors = tile_vectors(kRows), kVectorBytes = kLanes * Format::kBytes;
  for (int first = 0; first < kPanelVectors; first += kVectors) {
    Floats sums[kRows][kVectors];
    RINGMILL_UNROLL for (int r = 0; r < kRows; ++r) {
      RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = resume ? load(out[r] + (first + v) * kLanes) : Floats{};
      }
    }
    const char* w = panel.data + first * kVectorBytes;
    const char* ahead = panel.ahead;
    const Index stride = panel.stride, words = panel.steps * Format::kParts;
    for (Index k = 0; k < words; k += Format::kParts, w += stride, ahead += ahead_per_step) {
      RINGMILL_UNROLL for (int line = 0; line < kVectors * kVectorBytes; line += kCacheLine) {
        __builtin_prefetch(ahead + line, 0, 2);
      }
      RINGMILL_UNROLL for (int part = 0; part < Format::kParts; ++part) {
        // Makes each part load its weights again: keeping them in registers would push sums out to the stack.
        if constexpr (kRows > 2) asm("" : "+r"(w));
        Floats weights[kVectors];
        RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) weights[v] = Format::decode(w + v * kVectorBytes, part);
        RINGMILL_UNROLL for (int r = 0; r < kRows; ++r) {
          const Floats input = splat(x[r][k + part]);
          RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) {
            sums[r][v] = Format::accumulate(input, weights[v], sums[r][v]);
          }
        }
      }
    }
    panel.ahead = ahead;
    RINGMILL_UNROLL for (int r = 0; r < kRows; ++r) {
      RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) store(out[r] + (first + v) * kLanes, sums[r][v]);
    }
  }
}

template <class Format, int kRows = kTileRows>
RINGMILL_INLINE void multiply_rows(Index rows, Rows x, Panel& panel, Index ahead_per_step, Rows out, bool resume) {
  if (rows >= kRows) return multiply_tile<Format, kRows>(x, panel, ahead_per_step, out, resume);
  if constexpr (kRows > 1) multiply_rows<Format, kRows - 1>(rows, x, panel, ahead_per_step, out, resume);
}

// out[rows, kPanel] = x[rows, K] * panel[K, kPanel]. With `resume` the sums go on from what `out` holds.
template <class Format>
void multiply_panel(Index rows, Rows x, Panel panel, Rows out, bool resume = false) {
  const Index ahead_per_step = ceil_div(kPanel * Format::kBytes, passes_over_panel(rows));
  for (Index row = 0; row < rows; row += kTileRows) {
    multiply_rows<Format>(rows - row, x.from(row), panel, ahead_per_step, out.from(row), resume);
  }
}
