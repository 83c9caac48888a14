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
// In latent attention a query has a second part, `latent_q`, which meets the values and adds to the score.
// With `ends`, a query may also see positions after its own. Its window still counts back from its own.
#include "kernels/stream.h"
#include "kernels/panel.h"
#include "formats/kv.h"
#include "kernels/attention_span.h"
#include "kernels/attention_floats.h"
#include "kernels/attention_bytes.h"

template <class Products>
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
        ends_(call.optional("ends")),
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
    panel_bytes_ = kPanel * round_up(std::max({kSpan, 2 * dim_, 2 * value_dim_}), kVectorBytes);
    own_bytes = panel_bytes_ + tile_tokens_ * group_ * (3 * pitch_ + kScorePitch) * sizeof(float);
    tiles_.reserve(q_.shape[0]);
    finished_spans_.reserve(q_.shape[0] * kv_heads_);
  }

  Index plan(int, int workers) override {
    tiles_.clear();
    Index spans = 1;
    most_queries_ = 0;
    for (Index row = 0, rows = live_rows(q_.shape[0]); row < rows; ++row) {
      const Index user = std::clamp<Index>(users_.integer(row), 0, page_table_.shape[0] - 1);
      const Index position = within_table(positions_.integer(row)), last = last_seen(row, position);
      const Tile* open = tiles_.empty() ? nullptr : &tiles_.back();
      if (!open || open->user != user || open->position + open->tokens != position || open->tokens == tile_tokens_) {
        tiles_.push_back({row, 0, user, position, last});
      }
      tiles_.back().last = std::max(tiles_.back().last, last);
      most_queries_ = std::max(most_queries_, ++tiles_.back().tokens * group_);
      spans = std::max(spans, last / kSpan + 1);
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
    Words* panel = reinterpret_cast<Words*>(context.own);
    const Rows q{reinterpret_cast<float*>(context.own + panel_bytes_), pitch_}, part = q.from(queries),
                                                                                total = part.from(queries);
    const Scores scores{total[queries]};
    const Rows saved = Rows{reinterpret_cast<float*>(context.shared), pitch_}.from(tile_head * split_ * most_queries_);
    const Index first_span = oldest(tile.position) / kSpan, last_span = tile.last / kSpan;

    if (split_ > 1) {
      const Index span = item % split_;
      if (span < first_span || span > last_span) return;
      load_queries(tile, head, q);
      attend(tile_head, span, !context.continues, q, scores, panel, saved.from(span * most_queries_));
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
      if (split_ == 1) attend(tile_head, span, span == first_span && !context.continues, q, scores, panel, part);
      const Rows sums = split_ == 1 ? part : saved.from(span * most_queries_);
      for (Index query = 0; query < queries; ++query) merge(sums[query], total[query]);
    }
    for (Index query = 0; query < queries; ++query) {
      float* out = locate(out_, value_dim_, tile, head, query);
      const float divisor = weight_sum(total[query]) * Products::finish(total[query], value_dim_);
      for (Index d = 0; d < value_dim_; d += kLanes)
        store_some(out + d, value_dim_ - d, load(total[query] + d) / divisor);
    }
  }

  Index streamed_bytes(int, Index item, const Context&) const override {
    const Tile& tile = tiles_[item / split_ % tiles_.size()];
    const Index seen = tile.last + 1;
    return ((dim_ + value_dim_) * Products::kItemBytes + (key_scales_ ? 2 * sizeof(float) : 0)) *
           (split_ > 1 ? std::clamp<Index>(seen - item % split_ * kSpan, 0, kSpan) : seen);
  }

 private:
  static constexpr Index kTileQueries = 96;
  static constexpr Index kSplitBytes = 16 << 20;
  static constexpr float kLog2E = 1.44269504f;  // scores are kept times this, since powers of two are cheaper

  struct Tile {
    Index row, tokens, user, position;
    Index last;  // the furthest position that any of its tokens sees
  };

  // A query's partial result, as in online softmax: width_ weighted sums of values, then the highest score, then the
  // sum of the softmax weights.
  float& max_score(float* partial) const { return partial[width_]; }
  float& weight_sum(float* partial) const { return partial[width_ + 1]; }
  void clear(float* partial) const {
    std::fill_n(partial, pitch_, 0.0f);
    max_score(partial) = -kInfinity;
  }

  Index within_table(Index position) const { return std::clamp<Index>(position, 0, page_table_.shape[1] * kPage - 1); }
  Index last_seen(Index row, Index position) const {
    return ends_ ? std::max(position, within_table(ends_.integer(row))) : position;
  }
  Index oldest(Index position) const { return window_ > 0 ? std::max<Index>(0, position - window_ + 1) : 0; }

  float* locate(const View& heads, Index dim, const Tile& tile, Index head, Index query) const {
    return heads.row(tile.row + query / group_) + (head * group_ + query % group_) * dim;
  }

  void load_queries(const Tile& tile, Index head, Rows q) const {
    for (Index query = 0; query < tile.tokens * group_; ++query) {
      load_query(locate(q_, dim_, tile, head, query), dim_, q[query]);
      if (latent_q_) load_query(locate(latent_q_, value_dim_, tile, head, query), value_dim_, q[query] + latent_at_);
    }
  }

  void load_query(const float* from, Index dim, float* to) const {
    for (Index d = 0; d < dim; d += kLanes) store(to + d, load_some(from + d, dim - d) * scale_);
    Products::prepare_query(to, dim);
  }

  Index first_seen(const Tile& tile, Index span) const {
    return std::max(span * kSpan, oldest(tile.position) / kPage * kPage);
  }

  PageList pages_of(const View& cache, Index tile_head, Index span) const {
    const Tile& tile = tiles_[tile_head % tiles_.size()];
    const Index head = tile_head / tiles_.size(), first = first_seen(tile, span) / kPage;
    const Index last = std::min((span + 1) * kSpan - 1, tile.last) / kPage;
    PageList pages{};
    for (Index i = 0; cache && i <= kSpanPages; ++i) {
      const Index page = page_table_.integer(tile.user, std::min(first + i, last));
      pages[i] = cache.at(std::clamp<Index>(page, 0, cache.shape[0] - 1), head);
    }
    return pages;
  }

  // The keys that this worker will need after this span's, if it takes the next item.
  PageList next_keys(Index tile_head, Index span) const {
    if (span == tiles_[tile_head % tiles_.size()].last / kSpan) {
      tile_head = std::min<Index>(tile_head + 1, tiles_.size() * kv_heads_ - 1);
      span = oldest(tiles_[tile_head % tiles_.size()].position) / kSpan - 1;
    }
    return pages_of(keys_, tile_head, span + 1);
  }

  // Computes the partial results of one span. `cold` says that nothing has prefetched its keys.
  void attend(Index tile_head, Index number, bool cold, Rows q, Scores scores, Words* panel, Rows out) const {
    const Tile& tile = tiles_[tile_head % tiles_.size()];
    const Index queries = tile.tokens * group_, begin = first_seen(tile, number);
    const Index count = std::min((number + 1) * kSpan, tile.last + 1) - begin;
    const auto pages = [&](const View& cache) { return pages_of(cache, tile_head, number); };
    const Span span{count,
                    dim_,
                    value_dim_,
                    pages(keys_),
                    pages(values_),
                    pages(key_scales_),
                    pages(value_scales_),
                    next_keys(tile_head, number)};
    for (Index i = 0; key_scales_ && i < span.pages(); ++i) {
      for (const char* at : {span.key_scales[i], span.value_scales[i]})
        __builtin_prefetch(at), __builtin_prefetch(at + kCacheLine);
    }
    PagePrefetcher at_once(span.keys.data());
    for (Index bytes = 0; cold && bytes < kSpan * dim_ * Products::kItemBytes; bytes += kBurstBytes) at_once.burst();

    Products::score_keys(span, queries, q, scores, panel);
    if (latent_q_) Products::score_values(span, queries, q.from(0, latent_at_), scores, panel);
    const auto seen = [&](Index token) { return last_seen(tile.row + token, tile.position + token) + 1 - begin; };
    for (Index query = 0; query < queries; ++query) {
      const Index token = query / group_;
      masked_exponentials(scores[query], count, oldest(tile.position + token) - begin, seen(token) - 1, out[query]);
      Products::prepare_weights(span, scores[query]);
    }
    Products::weigh_values(span, queries, group_, seen, scores, out, panel);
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

  const View q_, latent_q_, keys_, values_, key_scales_, value_scales_, positions_, ends_, users_, page_table_;
  const View sinks_, out_;
  const float scale_;
  const Index window_, kv_heads_, dim_, value_dim_, group_, tile_tokens_, width_, latent_at_, pitch_;
  std::vector<Tile> tiles_;
  PartCounts finished_spans_;
  Index split_ = 1, most_queries_ = 0, panel_bytes_;
};

std::unique_ptr<Kernel> make_attention(const Call& call) {
  return call.optional("key_scales") ? make<Attention<ByteProducts>>(call) : make<Attention<FloatProducts>>(call);
}

constexpr Entry kEntries[] = {{"attention", make_attention}};
