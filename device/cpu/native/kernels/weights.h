// What the kernels need to know about a weight format, and the floating-point formats. formats/ has the others.
using WeightPrefetcher = PacedPrefetcher<RangePrefetcher>;

struct Panel {
  const char* data;
  Index bytes;
  Index stride;  // bytes from one step to the next; bf16 pairs and quantised formats ignore it
  Index depth;   // K
};

// Some of K. It starts at a multiple of every format's chunk.
struct Section {
  Index first, end;
};

struct WeightFormat {
  const char* name;
  Index chunk;      // elements of K that are multiplied at a time
  Index row_bytes;  // what one row of activations takes for one chunk
  // Converts a chunk of a row of activations to those bytes.
  void (*prepare)(const float* x, Index count, char* row);
  // out[rows, kPanel] = x * panel over a section, whose chunks x holds as [chunks, rows, row_bytes].
  void (*multiply)(Index rows, char* x, const Panel& panel, Section section, float* out, WeightPrefetcher& prefetcher);
  void (*read_column)(const Panel& panel, Index column, float* out);  // as fp32
  std::unique_ptr<Kernel> (*pack)(const Call&);                       // from a checkpoint's rows
};

const WeightFormat& format_of(const View& w);  // formats/list.h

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

  static void multiply(Index rows, char* x, const Panel& panel, Section section, float* out,
                       WeightPrefetcher& prefetcher) {
    with_reader(panel, [&](auto w, Index steps) {
      const Index first = section.first / kDepth;
      w.advance(first);
      for (Index done = first; done * kDepth < section.end; done += kChunkSteps, x += rows * kRowBytes) {
        const Index now = std::min(kChunkSteps, steps - done);
        prefetcher.request(panel.bytes * now / steps);
        const FixedRows<kChunkWords> inputs{reinterpret_cast<float*>(x)};
        multiply_chunk(rows, inputs, w, now, {out, kPanel}, done > first, prefetcher);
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
        if (header->coded) return function(CodedReader<>(header), steps);
      }
      function(Strided<Numbers>{panel.data + header->bytes(), kPanel * Numbers::kBytes}, steps);
    } else {
      function(Strided<Numbers>{panel.data, panel.stride}, panel.depth);
    }
  }
};
