// What the kernels need to know about a weight format. The formats are in formats/.
#pragma once
#include "kernels/stream.h"
#include "kernels/floats.h"

using WeightPrefetcher = PacedPrefetcher<RangePrefetcher>;

constexpr Index kMostRows = 128;  // that a format multiplies at a time

struct Panel {
  const char* data;
  Index bytes;
  Index stride;  // bytes from one step to the next; bf16 pairs and integer formats ignore it
  Index depth;   // K
  const char* codebook = nullptr;
};

// Some of K. It starts at a multiple of every format's chunk.
struct Section {
  Index first, end;
};

struct WeightFormat {
  Index chunk;      // elements of K that are multiplied at a time
  Index row_bytes;  // what one row of activations takes for one chunk
  // Converts a chunk of a row of activations to those bytes.
  void (*prepare)(const float* x, Index count, char* row);
  // out[rows, kPanel] = x * panel over a section, whose chunks x holds as [chunks, rows, row_bytes].
  void (*multiply)(Index rows, char* x, const Panel& panel, Section section, float* out, WeightPrefetcher& prefetcher);
  void (*read_column)(const Panel& panel, Index column, float* out);  // as fp32
};

template <class Weights>
constexpr WeightFormat kFormat{Weights::kChunk, Weights::kRowBytes, Weights::prepare, Weights::multiply,
                               Weights::read_column};

template <class Weights, class Packer>
constexpr Entry weight_format(const char* name) {
  return {name, make<Packer>, &kFormat<Weights>};
}

inline const WeightFormat& format_of(const View& w) {
  return *static_cast<const WeightFormat*>(built_sets().at(kSet).format(w).format);
}

// Weights are [experts, panels, ...]. bf16 panels differ in size, so a table of their offsets comes first.
inline const char* panel_at(const View& w, Index expert, Index panel) {
  if (w.type != Type::kBf16Pair) return w.at(expert, panel);
  return w.data + reinterpret_cast<const Index*>(w.data)[expert * w.shape[1] + panel];
}

inline Panel panel_of(const View& w, Index expert, Index panel, Index depth, const char* codebook) {
  const char* data = panel_at(w, expert, panel);
  return {data, panel_at(w, expert, panel + 1) - data, w.stride[2], depth, codebook};
}
