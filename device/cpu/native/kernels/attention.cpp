// Causal grouped-query attention over the paged cache.
//
// keys are [pages, kv_heads, dim, kPage] and values [pages, kv_heads, kPage, dim], so both products can use the panel
// matmul. A tile is some consecutive tokens of one user, and a tile_head numbers a pair of a tile and a KV head. The
// KV head is read once for all of the tile's queries that share it.
//
// The context is cut into spans at multiples of kSpan. Each span is summed from zero and the spans are merged in order.
// The result is therefore the same whether one worker does all the spans or each is a work item of its own. Masked
// positions add exact zeros.
//
// A q8 cache (formats/kv.h) is rotated, so the queries are rotated too and the results rotated back. A key's scale
// multiplies its score, and a value's scale its softmax weight.
//
// In latent attention a query has a second part, `latent_q`, which meets the values and adds to the score.
#include "kernels/stream.h"
#include "kernels/panel.h"
#include "formats/kv.h"

class Attention final : public Kernel {
 public:
  explicit Attention(const Call& call)
      : Kernel(call),
        q_(call.tensor("q")),
        latent_q_(call.optional("latent_q")),
        keys_(call.tensor("keys")),
        values_(call.tensor("values")),
        key_scales_(call.optional("key_scales")),
        value_scales_(call.optional("value_scales")),
        positions_(call.tensor("positions")),
        users_(call.tensor("users")),
        page_table_(call.tensor("page_table")),
        sinks_(call.optional("sinks")),
        out_(call.tensor("out")),
        scale_(call.real("scale") * kLog2E),
        window_(call.integer("window")),
        kv_heads_(keys_.shape[1]),
        dim_(keys_.shape[2]),
        value_dim_(values_.shape[3]),
        group_(q_.shape[1] / (kv_heads_ * dim_)),
        tile_tokens_(std::max<Index>(1, kTileQueries / group_)),
        width_(round_up(value_dim_, kPanel)),
        latent_at_(latent_q_ ? round_up(dim_, kPanel) : 0),
        pitch_(latent_at_ + width_ + 16) {
    shared_bytes = kSplitBytes;
    own_bytes = tile_tokens_ * group_ * (3 * pitch_ + 2 * kScorePitch) * sizeof(float);
    tiles_.reserve(q_.shape[0]);
    finished_spans_.reserve(q_.shape[0] * kv_heads_);
  }

  Index plan(int, int workers) override {
    tiles_.clear();
    Index spans = 1;
    most_queries_ = 0;
    for (Index row = 0, rows = live_rows(q_.shape[0]); row < rows; ++row) {
      const Index user = std::clamp<Index>(users_.integer(row), 0, page_table_.shape[0] - 1);
      const Index position = std::clamp<Index>(positions_.integer(row), 0, page_table_.shape[1] * kPage - 1);
      const Tile* open = tiles_.empty() ? nullptr : &tiles_.back();
      if (!open || open->user != user || open->last() + 1 != position || open->tokens == tile_tokens_) {
        tiles_.push_back({row, 0, user, position});
      }
      most_queries_ = std::max(most_queries_, ++tiles_.back().tokens * group_);
      spans = std::max(spans, position / kSpan + 1);
    }
    // A few users have too few KV heads to keep every worker busy, so their spans become items.
    const Index tile_heads = tiles_.size() * kv_heads_;
    const bool fits = tile_heads * spans * most_queries_ * pitch_ * Index{sizeof(float)} <= kSplitBytes;
    split_ = workers > 1 && tile_heads < 8 * workers && fits ? spans : 1;
    if (split_ > 1) finished_spans_.reset(tile_heads);
    return tile_heads * split_;
  }

  void run(int, Index item, const Context& context) const override {
    const Index tile_head = item / split_, head = tile_head / tiles_.size();
    const Tile& tile = tiles_[tile_head % tiles_.size()];
    const Index queries = tile.tokens * group_;
    const Rows q{reinterpret_cast<float*>(context.own), pitch_}, part = q.from(queries), total = part.from(queries);
    const Scores scores{total[queries]};
    const Rows saved = Rows{reinterpret_cast<float*>(context.shared), pitch_}.from(tile_head * split_ * most_queries_);
    const Index first_span = oldest(tile.position) / kSpan, last_span = tile.last() / kSpan;

    const auto attend = key_scales_ ? &Attention::attend<Int8> : &Attention::attend<F16>;

    if (split_ > 1) {
      const Index span = item % split_;
      if (span < first_span || span > last_span) return;
      load_queries(tile, head, q);
      (this->*attend)(tile_head, span, !context.continues, q, scores, saved.from(span * most_queries_));
      if (!finished_spans_.finish(tile_head, last_span - first_span + 1)) return;
    } else {
      load_queries(tile, head, q);
    }
    for (Index query = 0; query < queries; ++query) {
      clear(total[query]);
      // A sink is a score with no value behind it.
      if (!sinks_) continue;
      max_score(total[query]) = *sinks_.row(head * group_ + query % group_) * kLog2E;
      weight_sum(total[query]) = 1;
    }
    for (Index span = first_span; span <= last_span; ++span) {
      if (split_ == 1) (this->*attend)(tile_head, span, span == first_span && !context.continues, q, scores, part);
      const Rows sums = split_ == 1 ? part : saved.from(span * most_queries_);
      for (Index query = 0; query < queries; ++query) merge(sums[query], total[query]);
    }
    for (Index query = 0; query < queries; ++query) {
      float* out = locate(out_, value_dim_, tile, head, query);
      const float divisor = weight_sum(total[query]) * rotation_gain(value_dim_);
      if (value_scales_) rotate_head(total[query], value_dim_);
      for (Index d = 0; d < value_dim_; d += kLanes)
        store_some(out + d, value_dim_ - d, load(total[query] + d) / divisor);
    }
  }

  Index streamed_bytes(int, Index item, const Context&) const override {
    const Tile& tile = tiles_[item / split_ % tiles_.size()];
    const Index seen = tile.last() + 1;
    return (keys_.stride[2] * dim_ / kPage + values_.stride[2] + (key_scales_ ? 2 * sizeof(float) : 0)) *
           (split_ > 1 ? std::clamp<Index>(seen - item % split_ * kSpan, 0, kSpan) : seen);
  }

 private:
  static constexpr Index kPage = kPanel;
  static constexpr Index kSpanPages = kBurstLines, kSpan = kSpanPages * kPage;
  static constexpr Index kScorePitch = kSpan + 16;
  static constexpr Index kTileQueries = 96;
  static constexpr Index kSplitBytes = 16 << 20;
  static constexpr float kLog2E = 1.44269504f;  // scores are kept times this, since powers of two are cheaper

  using Scores = FixedRows<kScorePitch>;

  // The positions of a span that a tile sees, and their pages. The last page repeats to fill the list.
  struct SpanPages {
    Index begin, end;
    const char* starts[kSpanPages + 1];
  };

  // A panel of values that runs on from one page into the next.
  template <class Numbers>
  struct PagedValues {
    using Format = Numbers;
    static constexpr bool kWholeTicksOnly = false;
    const char* const* page;
    Index column, stride;  // in bytes
    Index token = 0;

    RINGMILL_INLINE Floats vector(int step, int v) const {
      return Format::decode(*page + column + (token + step) * stride + v * kLanes * Format::kBytes);
    }
    RINGMILL_INLINE void advance(int steps) {
      token += steps;
      page += token / kPage, token &= kPage - 1;
    }
  };

  struct Tile {
    Index row, tokens, user, position;
    Index last() const { return position + tokens - 1; }
  };

  // A query's partial result, as in online softmax: width_ weighted sums of values, then the highest score, then the
  // sum of the softmax weights.
  float& max_score(float* partial) const { return partial[width_]; }
  float& weight_sum(float* partial) const { return partial[width_ + 1]; }
  void clear(float* partial) const {
    std::fill_n(partial, pitch_, 0.0f);
    max_score(partial) = -kInfinity;
  }

  float rotation_gain(Index dim) const { return key_scales_ ? rotation_block(dim) : 1; }

  Index oldest(Index position) const { return window_ > 0 ? std::max<Index>(0, position - window_ + 1) : 0; }

  float* locate(const View& heads, Index dim, const Tile& tile, Index head, Index query) const {
    return heads.row(tile.row + query / group_) + (head * group_ + query % group_) * dim;
  }

  const char* page(const View& cache, const Tile& tile, Index head, Index position) const {
    return cache.at(std::clamp<Index>(page_table_.integer(tile.user, position / kPage), 0, cache.shape[0] - 1), head);
  }

  void load_queries(const Tile& tile, Index head, Rows q) const {
    for (Index query = 0; query < tile.tokens * group_; ++query) {
      load_query(locate(q_, dim_, tile, head, query), dim_, q[query]);
      if (latent_q_) load_query(locate(latent_q_, value_dim_, tile, head, query), value_dim_, q[query] + latent_at_);
    }
  }

  void load_query(const float* from, Index dim, float* to) const {
    const float scale = scale_ / rotation_gain(dim);
    for (Index d = 0; d < dim; d += kLanes) store(to + d, load_some(from + d, dim - d) * scale);
    if (key_scales_) rotate_head(to, dim);
  }

  SpanPages pages_of(const View& cache, const Tile& tile, Index head, Index span) const {
    SpanPages pages{};
    pages.begin = std::max(span * kSpan, oldest(tile.position) / kPage * kPage);
    pages.end = std::min((span + 1) * kSpan, tile.last() + 1);
    for (Index i = 0; i <= kSpanPages; ++i) {
      const Index position = std::min(pages.begin + i * kPage, tile.last());
      const bool fresh = i == 0 || pages.begin + i * kPage < pages.end;
      pages.starts[i] = fresh ? page(cache, tile, head, position) : pages.starts[i - 1];
    }
    return pages;
  }

  // The keys that this worker will need after this span's, if it takes the next item.
  SpanPages next_keys(Index tile_head, Index span) const {
    if (span == tiles_[tile_head % tiles_.size()].last() / kSpan) {
      tile_head = std::min<Index>(tile_head + 1, tiles_.size() * kv_heads_ - 1);
      span = oldest(tiles_[tile_head % tiles_.size()].position) / kSpan - 1;
    }
    return pages_of(keys_, tiles_[tile_head % tiles_.size()], tile_head / tiles_.size(), span + 1);
  }

  // Computes the partial results of one span. It prefetches the span's values while it multiplies the keys, and the
  // next span's keys while it multiplies the values. `cold` says that nothing has prefetched this span's keys.
  template <class Numbers>
  void attend(Index tile_head, Index span, bool cold, Rows q, Scores scores, Rows out) const {
    const Tile& tile = tiles_[tile_head % tiles_.size()];
    const Index head = tile_head / tiles_.size(), queries = tile.tokens * group_;
    const SpanPages keys = pages_of(keys_, tile, head, span), values = pages_of(values_, tile, head, span);
    const SpanPages next = next_keys(tile_head, span);
    const Index count = keys.end - keys.begin, pages = ceil_div(count, kPage);
    const Index span_bytes = kSpanPages * dim_ * keys_.stride[2];
    if (cold) {
      PagePrefetcher at_once(keys.starts);
      for (Index bytes = 0; bytes < span_bytes; bytes += kBurstBytes) at_once.burst();
    }

    constexpr bool kScaled = std::is_same_v<Numbers, Int8>;
    const float* scales[2][kSpanPages];  // of the keys and of the values
    for (Index i = 0; kScaled && i < 2 * pages; ++i) {
      const char* at = page(i % 2 ? value_scales_ : key_scales_, tile, head, keys.begin + i / 2 * kPage);
      __builtin_prefetch(at), __builtin_prefetch(at + kCacheLine);
      scales[i % 2][i / 2] = reinterpret_cast<const float*>(at);
    }

    PacedPrefetcher<PagePrefetcher> value_prefetcher(values.starts), key_prefetcher(next.starts);
    for (Index i = 0; i < pages; ++i) {
      Strided<Numbers> panel{keys.starts[i], keys_.stride[2]};
      for (Index d = 0; d < dim_; d += kChunkWords) {
        const Index steps = std::min<Index>(kChunkWords, dim_ - d);
        value_prefetcher.request(span_bytes * steps / (pages * dim_));
        multiply_chunk(queries, q.from(0, d), panel, steps, {scores[0] + i * kPage, kScorePitch}, d > 0,
                       value_prefetcher);
      }
    }
    const Scores latent = scores.from(queries);
    for (Index i = 0; latent_q_ && i < pages; ++i)
      score_values<Numbers>(values.starts[i], values.starts[i + 1], queries, q.from(0, latent_at_),
                            {latent[0] + i * kPage, kScorePitch});
    for (Index query = 0; query < queries; ++query) {
      const Index position = tile.position + query / group_;
      if (kScaled) rescale(scores[query], count, scales[0]);
      if (kScaled && latent_q_) rescale(latent[query], count, scales[1]);
      for (Index i = 0; latent_q_ && i < count; i += kLanes)
        store(scores[query] + i, load(scores[query] + i) + load(latent[query] + i));
      masked_exponentials(scores[query], count, oldest(position) - keys.begin, position - keys.begin, out[query]);
      if (kScaled) rescale(scores[query], count, scales[1]);
    }
    // Values past the end are never read: a reused page may hold anything there, and zero times NaN is NaN.
    weigh_values<Numbers>(values, queries, scores, count, out, key_prefetcher, span_bytes);
    // Nor may a NaN in a later token of the tile reach the earlier ones. It may be a drafted token that is rejected.
    if (keys.end <= tile.position + 1 || !has_nan(out[0])) return;
    for (Index query = 0; query < queries; query += group_) {
      const Index seen = std::clamp<Index>(tile.position + query / group_ + 1 - keys.begin, 0, count);
      weigh_values<Numbers>(values, group_, scores.from(query), seen, out.from(query), key_prefetcher, 0);
    }
  }

  // out[queries, kPage] = q * a page of values, which is transposed a chunk at a time. It prefetches the `next` page.
  template <class Numbers>
  void score_values(const char* page, const char* next, Index queries, Rows q, Rows out) const {
    const Index stride = values_.stride[2];
    const char* eighths[kBurstLines];
    for (int i = 0; i < kBurstLines; ++i) eighths[i] = next + i * kPage / kBurstLines * stride;
    PacedPrefetcher<PagePrefetcher> prefetcher(eighths);
    const Tiles tiles(queries, kTileRows);
    Floats chunk[kChunkWords * kPanelVectors];
    for (Index d = 0; d < value_dim_; d += kChunkWords) {
      const Index steps = std::min<Index>(kChunkWords, value_dim_ - d);
      for (Index v = 0; v < kPanelVectors; ++v) {
        for (Index step = 0; step < steps; step += kLanes) {
          const char* from = page + v * kLanes * stride + (d + step) * Numbers::kBytes;
          Floats square[kLanes];
          RINGMILL_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = Numbers::decode(from + i * stride);
          transpose(square);
          RINGMILL_UNROLL for (int i = 0; i < kLanes; ++i) chunk[(step + i) * kPanelVectors + v] = square[i];
        }
      }
      prefetcher.request(kPage * steps * Numbers::kBytes);
      prefetcher.spread_over(tiles.passes(tile_vectors) * (steps / kStepsPerTick));
      tiles.each<kTileRows>([&]<int kRows>(Index row) {
        multiply_tile<kRows>(q.from(row, d), Decoded<F32>{chunk}, steps, out.from(row), d > 0, prefetcher);
      });
    }
  }

  // out[queries, dim] = weights * the span's first `count` values. Meanwhile it prefetches that many bytes.
  template <class Numbers>
  void weigh_values(const SpanPages& values, Index queries, Scores weights, Index count, Rows out,
                    PacedPrefetcher<PagePrefetcher>& prefetcher, Index bytes) const {
    for (Index d = 0; d < value_dim_; d += kPanel) {
      PagedValues<Numbers> panel{values.starts, d * Numbers::kBytes, values_.stride[2]};
      for (Index at = 0; at < count; at += kChunkWords) {
        const Index steps = std::min<Index>(kChunkWords, count - at);
        prefetcher.request(bytes * steps * kPanel / (count * width_));
        multiply_chunk(queries, weights.from(0, at), panel, steps, out.from(0, d), at > 0, prefetcher);
      }
    }
  }

  bool has_nan(const float* sums) const {
    return std::any_of(sums, sums + value_dim_, [](float sum) { return sum != sum; });
  }

  static RINGMILL_INLINE void rescale(float* scores, Index count, const float* const* pages) {
    for (Index i = 0; i < count; i += kPage, ++pages) {
      RINGMILL_UNROLL for (Index j = 0; j < kPage; j += kLanes)
          store(scores + i + j, load(scores + i + j) * load(*pages + j));
    }
  }

  // Replaces scores[first..last] by 2^(score - their maximum), and the others by zero. The maximum and the sum of the
  // exponentials go into `partial`.
  void masked_exponentials(float* scores, Index count, Index first, Index last, float* partial) const {
    Floats peaks = splat(-kInfinity), weight_sums{};
    count = round_up(count, kPage);
    for (Index i = 0; i < count && (first > 0 || last + 1 < count); i += kLanes) {
      const Ints at = lane_numbers() + static_cast<std::int32_t>(i);
      const Ints seen = (at >= static_cast<std::int32_t>(first)) & (at <= static_cast<std::int32_t>(last));
      store(scores + i, seen ? load(scores + i) : splat(-kInfinity));
    }
    for (Index i = 0; i < count; i += kPage) {
      Floats most = load(scores + i);
      RINGMILL_UNROLL for (Index j = kLanes; j < kPage; j += kLanes) most = larger(load(scores + i + j), most);
      peaks = larger(most, peaks);
    }
    const float highest = std::max(max_lanes(peaks), std::numeric_limits<float>::lowest());
    for (Index i = 0; i < count; i += kLanes) {
      const Floats weights = two_to_the(load(scores + i) - highest);
      store(scores + i, weights);
      weight_sums += weights;
    }
    max_score(partial) = highest;
    weight_sum(partial) = sum_lanes(weight_sums);
  }

  void merge(float* part, float* total) const {
    if (weight_sum(part) == 0) return;  // the span lies outside this query's window, or ahead of it
    const float highest = std::max(max_score(part), max_score(total));
    const Floats old_share = two_to_the(splat(max_score(total) - highest));
    const Floats new_share = two_to_the(splat(max_score(part) - highest));
    for (Index d = 0; d < value_dim_; d += kLanes) {
      store(total + d, mul_add(load(part + d), new_share, load(total + d) * old_share));
    }
    weight_sum(total) = weight_sum(part) * new_share[0] + weight_sum(total) * old_share[0];
    max_score(total) = highest;
  }

  const View q_, latent_q_, keys_, values_, key_scales_, value_scales_, positions_, users_, page_table_, sinks_, out_;
  const float scale_;
  const Index window_, kv_heads_, dim_, value_dim_, group_, tile_tokens_, width_, latent_at_, pitch_;
  std::vector<Tile> tiles_;
  PartCounts finished_spans_;
  Index split_ = 1, most_queries_ = 0;
};

constexpr Entry kEntries[] = {{"attention", make<Attention>}};
