// Attention's products for a q8 cache (formats/kv.h), as integer dot products.
//
// The cache is rotated, so each query is rotated too and its result rotated back. A query is rounded to 13 bits with
// one scale, since 8 would add half as much error again as the cache's own. Its softmax weights are multiplied by the
// values' scales, and rounded to bytes with a scale for each page. So no rounding depends on another query, or on where
// a step began.
//
// A page is first laid out as a panel, with two or four numbers to a lane, and all the tile's queries multiply that.
struct ByteProducts {
  static constexpr Index kItemBytes = 1;

  // In place, the query's floats become its 16-bit codes and then their scale.
  static void prepare_query(float* q, Index dim) {
    rotate_head(q, dim);
    Floats peaks{}, unless_finite{};
    for (Index d = 0; d < dim; d += kLanes) {
      peaks = larger(magnitude(load(q + d)), peaks);
      unless_finite += load(q + d) * 0.0f;
    }
    const float step = std::max(max_lanes(peaks), 0x1p-60f) / kMostQuery;
    for (Index d = 0; d < dim; d += kLanes)
      store(q + d / 2, __builtin_convertvector((Words)(load(q + d) / step + kRounder), Halves));
    q[dim / 2] = step / rotation_block(dim) + sum_lanes(unless_finite);
  }

  // Returns what the sums must still be divided by.
  static float finish(float* sums, Index dim) { return rotate_head(sums, dim), rotation_block(dim); }

  static void score_keys(const Span& span, Index queries, Rows q, Scores scores, Words* panel) {
    SpanPrefetcher prefetcher(span.values.data());
    prefetcher.request(kSpan * span.dim), prefetcher.spread_over(span.pages() * span.dim / 2);
    for (Index i = 0; i < span.pages(); ++i) {
      interleave_rows<2>(span.keys[i], kPage, span.dim / 2, panel, prefetcher);
      score(queries, q, panel, span.dim / 2, span.key_scales[i], scores.from(0, i * kPage), false);
    }
  }

  static void score_values(const Span& span, Index queries, Rows q, Scores scores, Words* panel) {
    using Narrow = std::int8_t __attribute__((vector_size(kVectorBytes / 2)));
    const auto read = [](const char* from) { return (Floats) __builtin_convertvector(load<Narrow>(from), Shorts); };
    for (Index i = 0; i < span.pages(); ++i) {
      prefetch_floats(reinterpret_cast<const float*>(span.values[i + 1]), kPage * span.value_dim / 4);
      transpose_page(span.values[i], span.value_dim, span.value_dim / 2, kVectorBytes / 2, read, panel);
      score(queries, q, panel, span.value_dim / 2, span.value_scales[i], scores.from(0, i * kPage), true);
    }
  }

  // In place, a query's softmax weights become the span's bytes, and then a scale for each page.
  static void prepare_weights(const Span& span, float* weights) {
    Floats scaled[kSpanPages][kPanelVectors];
    Ints peaks[kSpanPages];  // compared as integers, so that a NaN wins and reaches the scale
    RINGMILL_UNROLL for (int i = 0; i < kSpanPages; ++i) {
      peaks[i] = (Ints)splat(0x1p-100f);
      RINGMILL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const Floats weight = i < span.pages() ? load(weights + i * kPage + v * kLanes) : Floats{};
        scaled[i][v] = weight != 0 ? magnitude(weight * load(span.value_scales[i] + v * kVectorBytes)) : Floats{};
        peaks[i] = larger((Ints)scaled[i][v], peaks[i]);
      }
    }
    constexpr int kAtOnce = std::min<int>(kLanes, kSpanPages);
    float inverses[kSpanPages + kLanes];
    RINGMILL_UNROLL for (int i = 0; i < kSpanPages; i += kAtOnce) {
      const Floats peak = (Floats)max_of_each<kAtOnce>(peaks + i);
      store(inverses + i, splat(kMostWeight) / peak);
      store(weights + kScalesAt + i, peak * (1.0f / kMostWeight));
    }
    RINGMILL_UNROLL for (int i = 0; i < kSpanPages; ++i) {
      RINGMILL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const Words codes = (Words)mul_add(scaled[i][v], splat(inverses[i]), splat(kRounder));
        store(reinterpret_cast<char*>(weights) + i * kPage + v * kLanes, __builtin_convertvector(codes, LaneBytes));
      }
    }
  }

  // A position that a query does not see has a weight of exactly 0, and a byte is never NaN.
  static void weigh_values(const Span& span, Index queries, Index, auto, Scores weights, Rows out, Words* panel) {
    SpanPrefetcher prefetcher(span.next_keys.data());
    prefetcher.request(kSpan * span.dim);
    prefetcher.spread_over(ceil_div(span.value_dim, kPanel) * span.pages() * kPageSteps);
    for (Index d = 0; d < span.value_dim; d += kPanel) {
      for (Index i = 0; i < span.pages(); ++i)
        interleave_rows<4>(span.values[i] + d, span.value_dim, kPageSteps, panel + i * kPageSteps * kPanelVectors,
                           prefetcher);
      Tiles(queries, kByteTileRows).each<kByteTileRows>([&]<int kRows>(Index row) {
        weigh_tile<kRows>(weights.from(row), panel, span.pages(), out.from(row, d));
      });
    }
  }

 private:
#ifdef RINGMILL_BYTE_DOT
  static constexpr int kMostWeight = kSignedWeights ? 127 : 255;
  static RINGMILL_INLINE Words dot(Bytes weights, Bytes values, Words sum) { return dot_bytes(weights, values, sum); }
#else
  static constexpr int kMostWeight = 127;  // two products must fit 16 bits
  static RINGMILL_INLINE Words dot(Bytes weights, Bytes values, Words sum) {
    return sum + pair_sums(pair_products(weights, values));
  }
#endif
  static constexpr int kMostQuery = 4095, kPageSteps = kPage / 4, kScalesAt = kSpan / 4;

  // Each step takes kDeep rows of kPanel bytes. With two, a byte is widened to 16 bits.
  template <int kDeep>
  static RINGMILL_INLINE void interleave_rows(const char* rows, Index stride, Index steps, Words* __restrict panel,
                                              SpanPrefetcher& shared_prefetcher) {
    SpanPrefetcher prefetcher = shared_prefetcher;
    for (; steps > 0; --steps, rows += kDeep * stride) {
      prefetcher.tick();
      RINGMILL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        Words word{};
        RINGMILL_UNROLL for (int i = 0; i < kDeep; ++i) word |=
            ((Words)widen_signed_bytes(rows + i * stride + v * kLanes) & (~0u >> (32 - 32 / kDeep))) << 32 / kDeep * i;
        *panel++ = word;
      }
    }
    shared_prefetcher = prefetcher;
  }

  // sums += kSteps words of each row of x, times the panel.
  template <int kSteps, bool kShorts, int kRows, int kVectors, class Inputs>
  static RINGMILL_INLINE void multiply(Inputs x, const Words* panel, Words (&sums)[kRows][kVectors]) {
    RINGMILL_UNROLL for (int step = 0; step < kSteps; ++step) {
      Bytes cached[kVectors];
      RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) cached[v] = (Bytes)panel[step * kPanelVectors + v];
      RINGMILL_UNROLL for (int r = 0; r < kRows; ++r) {
        const Bytes own = (Bytes)(Words{} + load<std::uint32_t>(x[r] + step));
        RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[r][v] =
              kShorts ? dot_shorts((Shorts)own, (Shorts)cached[v], sums[r][v]) : dot(own, cached[v], sums[r][v]);
          RINGMILL_IN_REGISTER(sums[r][v]);
        }
      }
    }
  }

  static void score(Index queries, Rows q, const Words* panel, Index steps, const char* scales, Scores out, bool add) {
    Tiles(queries, kByteTileRows).each<kByteTileRows>([&]<int kRows>(Index row) {
      score_tile<kRows>(q.from(row), panel, steps, scales, out.from(row), add);
    });
  }

  template <int kRows>
  __attribute__((noinline)) static void score_tile(Rows q, const Words* panel, Index steps, const char* scales,
                                                   Scores out, bool add) {
    constexpr int kVectors = decoding_vectors(kRows);
    for (int first = 0; first < kPanelVectors; first += kVectors) {
      Words sums[kRows][kVectors] = {};
      for (Index step = 0; step < steps; step += 4)
        multiply<4, true>(q.from(0, step), panel + step * kPanelVectors + first, sums);
      RINGMILL_UNROLL for (int r = 0; r < kRows; ++r) {
        RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) {
          float* to = out[r] + (first + v) * kLanes;
          const Floats scale = load(scales + (first + v) * kVectorBytes) * q[r][steps];
          store(to, mul_add(__builtin_convertvector((Ints)sums[r][v], Floats), scale, add ? load(to) : Floats{}));
        }
      }
    }
  }

  template <int kRows>
  __attribute__((noinline)) static void weigh_tile(Scores weights, const Words* panel, Index pages, Rows out) {
    constexpr int kVectors = decoding_vectors(kRows);
    for (int first = 0; first < kPanelVectors; first += kVectors) {
      Floats totals[kRows][kVectors] = {};
      for (Index i = 0; i < pages; ++i) {
        Words sums[kRows][kVectors] = {};
        multiply<kPageSteps, false>(weights.from(0, i * kPageSteps), panel + i * kPageSteps * kPanelVectors + first,
                                    sums);
        RINGMILL_UNROLL for (int r = 0; r < kRows; ++r) {
          const Floats scale = splat(weights[r][kScalesAt + i]);
          RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) totals[r][v] =
              mul_add(__builtin_convertvector((Ints)sums[r][v], Floats), scale, totals[r][v]);
        }
      }
      RINGMILL_UNROLL for (int r = 0; r < kRows; ++r) {
        RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) store(out[r] + (first + v) * kLanes, totals[r][v]);
      }
    }
  }
};
