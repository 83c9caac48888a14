// Weights that stay floating-point numbers.
#include "kernels/weights.h"
#include "kernels/panel.h"
#include "kernels/coded.h"
#include "kernels/pack.h"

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
    if constexpr (std::is_same_v<Numbers, F32>) {  // nothing to decode, so the other columns need not be read
      for (Index k = 0; k < panel.depth; ++k)
        out[k] = load<float>(panel.data + k * panel.stride + column * F32::kBytes);
      return;
    }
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

#include "formats/fp8.h"  // in this unit, it shares the tiles that multiply decoded weights

// The first six are the values of Type, in its order.
constexpr Entry kEntries[] = {
    weight_format<FloatWeights<F32>, PackFloats>("float32"),
    weight_format<FloatWeights<F16>, PackFloats>("float16"),
    weight_format<FloatWeights<Bf16>, PackFloats>("bfloat16"),
    {"int32"},
    weight_format<FloatWeights<Bf16Pair>, PackBf16>("bfloat16_pairs"),
    {"int8"},
    weight_format<Fp8Weights, PackFp8>("FP8_32"),
    weight_format<Fp8Weights, PackFp8>("FP8_64"),
    weight_format<Fp8Weights, PackFp8>("FP8_128"),
};
