// What attention's two products are given: a span of the cache for one KV head, and a tile's queries.
constexpr Index kPage = kPanel;
constexpr Index kSpanPages = kBurstLines, kSpan = kSpanPages * kPage;
constexpr Index kScorePitch = kSpan + 16;
using Scores = FixedRows<kScorePitch>;
using SpanPrefetcher = PacedPrefetcher<PagePrefetcher>;

// Where each of a span's pages starts. The last one repeats to fill the list.
using PageList = std::array<const char*, kSpanPages + 1>;

struct Span {
  Index count;  // of the positions that the tile sees
  Index dim, value_dim;
  PageList keys, values, key_scales, value_scales;
  PageList next_keys;  // that this worker will probably need after these

  Index pages() const { return ceil_div(count, kPage); }
};

// Prefetches one wide page, as eight runs side by side.
struct Eighths {
  const char* starts[kBurstLines];
  Eighths(const char* page, Index bytes) {
    for (int i = 0; i < kBurstLines; ++i) starts[i] = page + i * bytes / kBurstLines;
  }
};

// panel[steps, kPanelVectors] = the start of each of a page's rows, which lie `stride` bytes apart. `read` makes a
// vector from `bytes` of a row.
template <class Read>
RINGMILL_INLINE void transpose_page(const char* page, Index stride, Index steps, Index bytes, Read read, void* panel) {
  for (Index v = 0; v < kPanelVectors; ++v) {
    const char* from = page + v * kLanes * stride;
    for (Index step = 0; step < steps; step += kLanes, from += bytes) {
      Floats square[kLanes];
      RINGMILL_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = read(from + i * stride);
      transpose(square);
      RINGMILL_UNROLL for (int i = 0; i < kLanes; ++i)
          store(static_cast<Floats*>(panel) + (step + i) * kPanelVectors + v, square[i]);
    }
  }
}
