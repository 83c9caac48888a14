// Attention's products for an fp16 cache. They are the float matmul's, with a page of keys or of values as the panel.
// Each prefetches what the next will read.
struct FloatProducts {
  static constexpr Index kItemBytes = F16::kBytes;

  static void prepare_query(float*, Index) {}
  static void prepare_weights(const Span&, float*) {}
  static float finish(float*, Index) { return 1; }

  // scores = q * keys
  static void score_keys(const Span& span, Index queries, Rows q, Scores scores, Words*) {
    SpanPrefetcher prefetcher(span.values.data());
    for (Index i = 0; i < span.pages(); ++i) {
      Strided<F16> panel{span.keys[i], kPage * kItemBytes};
      for (Index d = 0; d < span.dim; d += kChunkWords) {
        const Index steps = std::min<Index>(kChunkWords, span.dim - d);
        prefetcher.request(kSpan * kItemBytes * steps / span.pages());
        multiply_chunk(queries, q.from(0, d), panel, steps, {scores[0] + i * kPage, kScorePitch}, d > 0, prefetcher);
      }
    }
  }

  // scores += q * values. A page of them is transposed a chunk at a time.
  static void score_values(const Span& span, Index queries, Rows q, Scores scores, Words*) {
    const Index stride = span.value_dim * kItemBytes;
    const Tiles tiles(queries, kTileRows);
    Floats chunk[kChunkWords * kPanelVectors];
    for (Index i = 0; i < span.pages(); ++i) {
      const Eighths next(span.values[i + 1], kPage * stride);
      SpanPrefetcher prefetcher(next.starts);
      for (Index d = 0; d < span.value_dim; d += kChunkWords) {
        const Index steps = std::min<Index>(kChunkWords, span.value_dim - d);
        transpose_page(span.values[i] + d * kItemBytes, stride, steps, kLanes * kItemBytes, F16::decode, chunk);
        prefetcher.request(kPage * steps * kItemBytes);
        prefetcher.spread_over(tiles.passes(tile_vectors) * (steps / kStepsPerTick));
        tiles.each<kTileRows>([&]<int kRows>(Index row) {
          const Rows out{scores[row] + i * kPage, kScorePitch};
          multiply_tile<kRows>(q.from(row, d), Decoded<F32>{chunk}, steps, out, true, prefetcher);
        });
      }
    }
  }

  // out = weights * values. A token has a `group` of queries, which see the span's first `seen(token)` positions.
  static void weigh_values(const Span& span, Index queries, Index group, auto seen, Scores weights, Rows out, Words*) {
    // Values past the end are never read: a reused page may hold anything there, and zero times NaN is NaN.
    weigh(span, span.count, queries, weights, out, kSpan * span.dim * kItemBytes);
    // Nor may a NaN in a later token of the tile reach the earlier ones. It may be a drafted token that is rejected.
    Index fewest = span.count;
    for (Index token = 0; token * group < queries; ++token) fewest = std::min(fewest, seen(token));
    if (fewest == span.count || std::none_of(out[0], out[0] + span.value_dim, [](float sum) { return sum != sum; }))
      return;
    for (Index query = 0; query < queries; query += group)
      weigh(span, std::clamp<Index>(seen(query / group), 0, span.count), group, weights.from(query), out.from(query),
            0);
  }

 private:
  // A panel of values that runs on from one page into the next.
  struct PagedValues {
    using Format = F16;
    static constexpr bool kWholeTicksOnly = false;
    const char* const* page;
    Index column, stride;  // in bytes
    Index token = 0;

    RINGMILL_INLINE Floats vector(int step, int v) const {
      return F16::decode(*page + column + (token + step) * stride + v * kLanes * kItemBytes);
    }
    RINGMILL_INLINE void advance(int steps) {
      token += steps;
      page += token / kPage, token &= kPage - 1;
    }
  };

  // Over the first `count` values. Meanwhile it prefetches that many bytes.
  static void weigh(const Span& span, Index count, Index queries, Scores weights, Rows out, Index bytes) {
    SpanPrefetcher prefetcher(span.next_keys.data());
    for (Index d = 0; d < span.value_dim; d += kPanel) {
      PagedValues panel{span.values.data(), d * kItemBytes, span.value_dim * kItemBytes};
      for (Index at = 0; at < count; at += kChunkWords) {
        const Index steps = std::min<Index>(kChunkWords, count - at);
        prefetcher.request(bytes * steps / (count * ceil_div(span.value_dim, kPanel)));
        multiply_chunk(queries, weights.from(0, at), panel, steps, out.from(0, d), at > 0, prefetcher);
      }
    }
  }
};
