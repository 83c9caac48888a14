// What a matmul and an embedding need to know about a weight format:
//   kChunk       elements of K that are multiplied at a time
//   kRowBytes    what one row of activations takes for one chunk
//   prepare      converts a chunk of a row of activations to those bytes
//   multiply     out[rows, kPanel] = x * panel, for x laid out as [chunks, rows, kRowBytes]
//   read_column  decodes one column to fp32
using WeightPrefetcher = PacedPrefetcher<RangePrefetcher>;

struct Panel {
  const char* data;
  Index bytes;
  Index stride;  // bytes from one step to the next; bf16 pairs and quantised formats ignore it
  Index depth;   // K
};

// Weights are [experts, panels, ...]. bf16 panels differ in size, so a table of their offsets comes first.
inline const char* panel_at(const View& w, Index expert, Index panel) {
  if (w.type != Type::kBf16Pair) return w.at(expert, panel);
  return w.data + reinterpret_cast<const Index*>(w.data)[expert * w.shape[1] + panel];
}

inline Panel panel_of(const View& w, Index expert, Index panel, Index depth) {
  const char* data = panel_at(w, expert, panel);
  return {data, panel_at(w, expert, panel + 1) - data, w.stride[2], depth};
}

template <class Numbers>
struct FloatWeights {
  static constexpr Index kChunk = kChunkWords * Numbers::kInputsPerWord, kRowBytes = kChunkWords * sizeof(float);

  static void prepare(const float* x, Index count, char* row) {
    Numbers::prepare(x, count, reinterpret_cast<float*>(row));  // it pads to a whole vector
    if (kLanes < 2 * kStepsPerTick && count < kChunk)
      std::fill_n(reinterpret_cast<float*>(row) + count, padding(count), 0);
  }

  static void multiply(Index rows, char* x, const Panel& panel, float* out, WeightPrefetcher& prefetcher) {
    with_reader(panel, [&](auto w, Index steps) {
      for (Index done = 0; done < steps; done += kChunkSteps, x += rows * kRowBytes) {
        const Index now = std::min(kChunkSteps, steps - done);
        prefetcher.request(panel.bytes * now / steps);
        const FixedRows<kChunkWords> inputs{reinterpret_cast<float*>(x)};
        multiply_chunk(rows, inputs, w, now, {out, kPanel}, done > 0, prefetcher);
      }
    });
  }

  static void read_column(const Panel& panel, Index column, float* out) {
    Floats decoded[kChunkWords * kPanelVectors];
    with_reader(panel, [&](auto w, Index steps) {
      for (Index done = 0; done < steps; done += kChunkSteps) {
        w = decode_chunk(w, std::min(kChunkSteps, steps - done), decoded);
        for (Index k = 0; k < std::min(kChunk, panel.depth - done * kDepth); ++k) {
          const char* word =
              reinterpret_cast<const char*>(decoded) + 4 * (k / Numbers::kInputsPerWord * kPanel + column);
          out[done * kDepth + k] =
              Numbers::kInputsPerWord == 1 ? load<float>(word) : read_number(Type::kBf16, word + k % 2 * 2);
        }
      }
    });
  }

 private:
  static constexpr Index kDepth = Numbers::kParts * Numbers::kInputsPerWord;  // elements of K in a step
  static constexpr Index kChunkSteps = kChunk / kDepth;

  static Index padding(Index count) { return round_up(count, 2 * kStepsPerTick) - count; }

  template <class Function>
  static void with_reader(const Panel& panel, Function&& function) {
    if constexpr (std::is_same_v<Numbers, Bf16Pair>) {
      const auto* header = reinterpret_cast<const PanelHeader*>(panel.data);
      const Index steps = round_up(ceil_div(panel.depth, 2), kStepsPerTick);
      if constexpr (kFastLookup) {
        if (header->coded) return function(CodedReader(header), steps);
      }
      function(Strided<Numbers>{panel.data + header->bytes(), kPanel * Numbers::kBytes}, steps);
    } else {
      function(Strided<Numbers>{panel.data, panel.stride}, panel.depth);
    }
  }
};

template <class Format>
struct IntegerWeights {
  static constexpr Index kChunk = kChunkBlocks * kBlock, kRowBytes = sizeof(InputRow);

  static void prepare(const float* x, Index count, char* row) {
    auto* block = reinterpret_cast<InputBlock*>(row);
    for (; count >= kBlock; count -= kBlock, x += kBlock) (block++)->fill<Format>(x, kBlock);
    if (count > 0) block->fill<Format>(x, count);
  }

  static void multiply(Index rows, char* x, const Panel& panel, float* out, WeightPrefetcher& prefetcher) {
    std::fill_n(out, rows * kPanel, 0.0f);
    const Index blocks = ceil_div(panel.depth, kBlock);
    for (Index done = 0; done < blocks; done += kChunkBlocks, x += rows * kRowBytes) {
      const Index now = std::min<Index>(kChunkBlocks, blocks - done);
      prefetcher.request(now * Format::kBytes);
      multiply_blocks<Format>(rows, reinterpret_cast<InputRow*>(x), panel.data + done * Format::kBytes, now, out,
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
