// Attention in both directions over sequences that lie end to end, with no cache.
//
// Lanes are queries: a panel of them is transposed on the way in, and its results on the way out. Keys and values
// are then used as they lie, one number at a time, and the softmax never adds across lanes.
//
// An item is some queries of one sequence, for one head. It takes the keys a block at a time, and rescales its sums
// when a block raises the largest score. Blocks and panels are counted from the start of the sequence, and no lane
// depends on another, so the bits depend neither on where the sequence lies nor on how it is cut into items.
//
// `Numbers` is F32, or Bf16Pair for the bf16 dot product, whose words hold two neighbouring terms of a sum: two of a
// head's dimensions for the scores, and two keys for the values.
#include "kernels/stream.h"
#include "kernels/floats.h"

template <class Numbers>
class PackedAttention final : public Kernel {
 public:
  explicit PackedAttention(const Call& call)
      : Kernel(call),
        q_(call.tensor("q")),
        k_(call.tensor("k")),
        v_(call.tensor("v")),
        starts_(call.tensor("starts")),
        ends_(call.tensor("ends")),
        out_(call.tensor("out")),
        dim_(call.integer("head_dim")),
        heads_(q_.shape[1] / dim_),
        group_(q_.shape[1] / k_.shape[1]),
        reach_(call.integer("reach")),
        scale_(call.real("scale") * 1.44269504f),  // so that the softmax can take powers of 2
        padded_dim_(round_up(dim_, kLanes)) {
    own_bytes = sizeof(float) * (kKeys * (kQueries + 2 * padded_dim_) + kMostQueries * (2 * padded_dim_ + 2));
    runs_.reserve(q_.shape[0]);
  }

  Index plan(int, int workers) override {
    const Index rows = live_rows(q_.shape[0]);
    const Index most = std::clamp(round_up(rows * heads_ / (4 * workers), kQueries), kQueries, kMostQueries);
    runs_.clear();
    for (Index row = 0; row < rows; ++row) {
      const Index start = std::clamp<Index>(starts_.integer(row), 0, rows);
      const Index end = std::clamp<Index>(ends_.integer(row), start, rows);
      if (runs_.empty() || runs_.back().start != start || runs_.back().end != end || runs_.back().rows == most)
        runs_.push_back({row, 0, start, end});
      ++runs_.back().rows;
    }
    return runs_.size() * heads_;
  }

  void run(int, Index item, const Context& context) const override {
    const Run run = runs_[item / heads_];
    const Index head = item % heads_;
    float* const scores = reinterpret_cast<float*>(context.own);
    float *const keys = scores + kKeys * kQueries, *const values = keys + kKeys * padded_dim_;
    const auto each_panel = [&](auto&& function) {
      for (Index done = 0; done < run.rows; done += kQueries) {
        float* const q = values + kKeys * padded_dim_ + done * (2 * padded_dim_ + 2);
        float *const sums = q + padded_dim_ * kQueries, *const highest = sums + padded_dim_ * kQueries;
        function(QueryPanel{run.row + done, std::min(kQueries, run.rows - done), q, sums, highest, highest + kQueries});
      }
    };
    each_panel([&](const QueryPanel& panel) { begin(panel, head); });
    const Index nearest = std::max(run.start, run.row - reach_), stop = std::min(run.end, run.row + run.rows + reach_);
    const Index prefetched_rows = ceil_div(kKeys, ceil_div(run.rows, kQueries));
    for (Index first = nearest - (nearest - run.start) % kKeys; first < stop; first += kKeys) {
      const Index count = std::min(kKeys, run.end - first);
      gather_keys(first, count, head / group_, keys);
      gather_values(first, count, head / group_, values);
      Index ahead = first + kKeys;
      each_panel([&](const QueryPanel& panel) {
        // The next block's rows lie far apart, which no hardware prefetcher follows. Each panel asks for a few.
        for (const Index end = std::min({ahead + prefetched_rows, first + 2 * kKeys, stop}); ahead < end; ++ahead) {
          for (const View* each : {&k_, &v_}) prefetch_floats(each->row(ahead) + head / group_ * dim_, dim_);
        }
        const Index from = std::max(first, panel.row - reach_), skipped = (from - first) / kRows * kRows;
        const Index to = std::min(first + count, panel.row + panel.rows + reach_);
        if (from >= to) return;
        const Block block{first + skipped, to - first - skipped, keys + skipped * padded_dim_ / kDeep,
                          values + skipped * padded_dim_ / kDeep};
        panel.rows > kLanes ? attend<2>(panel, block, scores) : attend<1>(panel, block, scores);
      });
    }
    each_panel([&](const QueryPanel& panel) { finish(panel, head); });
  }

 private:
  static constexpr int kRows = kAccumulators >= 16 ? 8 : 4;  // of a tile. Both divide every head's width
  static constexpr Index kQueries = 2 * kLanes;              // in a panel
  static constexpr int kDeep = Numbers::kInputsPerWord;
  static constexpr Index kKeys = 64 * kDeep;  // in a block. With heads of 64, its keys and values fit the L1 cache
  static constexpr Index kMostQueries = 512;

  // Consecutive rows that all belong to the sequence from `start` to `end`.
  struct Run {
    Index row, rows, start, end;
  };

  struct QueryPanel {
    Index row, rows;
    float *q, *sums;         // [dim / kDeep, kQueries] and [dim, kQueries]
    float *highest, *total;  // [kQueries]: the largest score so far, and the sum of the weights
  };

  struct Block {
    Index row, rows;
    const float *keys, *values;  // [rows, padded_dim / kDeep] and [rows / kDeep, padded_dim]
  };

  // One word from the kDeep terms that `term` gives. With `round` false they are cut off, which is quicker.
  static RINGMILL_INLINE Floats word(auto term, bool round = true) {
    if constexpr (kDeep == 1) return term(0);
    const Floats low = term(0), high = term(1);
    return (Floats)((Words)(round ? round_to_bf16(low) : low) >> 16 |
                    ((Words)(round ? round_to_bf16(high) : high) & 0xffff0000));
  }

  void begin(const QueryPanel& panel, Index head) const {
    const View q = q_;
    const Index dim = dim_;
    for (Index lane = 0; lane < panel.rows; lane += kLanes) {
      for (Index d = 0; d < dim; d += kLanes) {
        Floats square[kLanes];
        RINGMILL_UNROLL for (int i = 0; i < kLanes; ++i) {
          square[i] = load_part(q.row(panel.row + std::min(lane + i, panel.rows - 1)) + head * dim + d, dim - d);
        }
        transpose(square);
        RINGMILL_UNROLL for (int i = 0; i < kLanes; ++i) {
          if (i % kDeep == 0)
            store(panel.q + (d + i) / kDeep * kQueries + lane, word([&](int j) { return square[i + j] * scale_; }));
          store(panel.sums + (d + i) * kQueries + lane, Floats{});
        }
      }
      // Finite, so that a query that is out of reach of a whole block gives it no weight, and not NaN.
      store(panel.highest + lane, splat(std::numeric_limits<float>::lowest()));
      store(panel.total + lane, Floats{});
    }
  }

  // In place, a head's rows may lie a multiple of 4 KiB apart, and evict each other. The zeros fill the last tile.
  void gather_keys(Index first, Index count, Index head, float* to) const {
    const Index pitch = padded_dim_ / kDeep;
    for (Index row = first; row < first + count; ++row, to += pitch)
      Numbers::prepare(k_.row(row) + head * dim_, dim_, to);
    std::fill_n(to, (round_up(count, kRows) - count) * pitch, 0.0f);
  }

  void gather_values(Index first, Index count, Index head, float* to) const {
    const View v = v_;
    const Index dim = dim_, end = first + count;
    for (Index row = first; row < end; row += kDeep) {
      for (Index d = 0; d < dim; d += kLanes, to += kLanes)
        store(to, word([&](int j) {
                return row + j < end ? load_part(v.row(row + j) + head * dim + d, dim - d) : Floats{};
              }));
    }
  }

  template <int kVectors>
  void attend(const QueryPanel panel, const Block block, float* scores) const {
    const Index dim = dim_, pitch = padded_dim_;
    for (Index key = 0; key < block.rows; key += kRows) {
      Floats tile[kRows][kVectors] = {};
      accumulate(block.keys + key * pitch / kDeep, pitch / kDeep, 1, panel.q, dim / kDeep, tile);
      put(tile, scores + key * kQueries);
    }
    Floats fade[kVectors];
    for (int v = 0; v < kVectors; ++v) fade[v] = weigh(panel, v * kLanes, block, scores + v * kLanes);
    for (Index d = 0; d < dim; d += kRows) {
      Floats tile[kRows][kVectors];
      RINGMILL_UNROLL for (int r = 0; r < kRows; ++r) {
        RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) tile[r][v] =
            load(panel.sums + (d + r) * kQueries + v * kLanes) * fade[v];
      }
      accumulate(block.values + d, 1, pitch, scores, ceil_div(block.rows, kDeep), tile);
      put(tile, panel.sums + d * kQueries);
    }
  }

  // Turns one vector's scores into weights. Returns what the weights of earlier blocks must be multiplied by.
  RINGMILL_INLINE Floats weigh(const QueryPanel& panel, Index lane, const Block& block, float* scores) const {
    if (std::max(panel.row + panel.rows - block.row, block.row + block.rows - panel.row) > reach_ + 1) {
      const Ints queries = lane_numbers() + int(panel.row + lane - block.row);
      for (int key = 0, reach = reach_; key < block.rows; ++key) {
        float* const at = scores + key * kQueries;
        store(at, larger(queries - key, key - queries) > reach ? splat(-kInfinity) : load(at));
      }
    }
    const Floats before = load(panel.highest + lane);
    Floats highest = before, other = before, total{};  // two maxima, so that neither waits for the last
    for (Index key = 0; key < block.rows; key += 2) {
      highest = larger(load(scores + key * kQueries), highest);
      other = larger(load(scores + std::min(key + 1, block.rows - 1) * kQueries), other);
    }
    highest = larger(highest, other);
    // The total is that of the weights as they were cut, so the cutting's bias cancels.
    if (block.rows % kDeep) store(scores + block.rows * kQueries, splat(-kInfinity));
    const Floats ones = word([](int) { return splat(1); }, false);
    for (Index step = 0; step * kDeep < block.rows; ++step) {
      const auto weight = [&](int j) { return two_to_the(load(scores + (step * kDeep + j) * kQueries) - highest); };
      const Floats weights = word(weight, false);
      store(scores + step * kQueries, weights);
      total = Numbers::accumulate(weights, ones, total);
    }
    const Floats fade = two_to_the(before - highest);
    store(panel.highest + lane, highest);
    store(panel.total + lane, mul_add(load(panel.total + lane), fade, total));
    return fade;
  }

  void finish(const QueryPanel& panel, Index head) const {
    const View out = out_;
    const Index dim = dim_;
    for (Index lane = 0; lane < panel.rows; lane += kLanes) {
      const Floats total = load(panel.total + lane), inverse = total == 0.0f ? Floats{} : 1.0f / total;
      for (Index d = 0; d < dim; d += kLanes) {
        Floats square[kLanes];
        RINGMILL_UNROLL for (int i = 0; i < kLanes; ++i) square[i] =
            load(panel.sums + (d + i) * kQueries + lane) * inverse;
        transpose(square);
        for (Index i = 0; i < std::min<Index>(kLanes, panel.rows - lane); ++i)
          store_part(out.row(panel.row + lane + i) + head * dim + d, dim - d, square[i]);
      }
    }
  }

  // tile[r] += the sum over the steps of x[r * down + step * along] * panel[step].
  template <int kVectors>
  static RINGMILL_INLINE void accumulate(const float* x, Index down, Index along, const float* panel, Index steps,
                                         Floats (&tile)[kRows][kVectors]) {
    for (; steps > 0; --steps, x += along, panel += kQueries) {
      Floats held[kVectors];
      RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) held[v] = load(panel + v * kLanes);
      RINGMILL_UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats input = splat(x[r * down]);
        RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) tile[r][v] = Numbers::accumulate(input, held[v], tile[r][v]);
      }
    }
  }

  template <int kVectors>
  static RINGMILL_INLINE void put(const Floats (&tile)[kRows][kVectors], float* to) {
    RINGMILL_UNROLL for (int r = 0; r < kRows; ++r) {
      RINGMILL_UNROLL for (int v = 0; v < kVectors; ++v) store(to + r * kQueries + v * kLanes, tile[r][v]);
    }
  }

  // A head is a multiple of 8 wide, so it ends with a whole vector or with half of one.
  static RINGMILL_INLINE Floats load_part(const float* from, Index left) {
    return kLanes <= 8 || left >= kLanes ? load(from) : load_some(from, kLanes / 2);
  }
  static RINGMILL_INLINE void store_part(float* to, Index left, Floats values) {
    kLanes <= 8 || left >= kLanes ? store(to, values) : store_some(to, kLanes / 2, values);
  }

  const View q_, k_, v_, starts_, ends_, out_;
  const Index dim_, heads_, group_, reach_;
  const float scale_;
  const Index padded_dim_;
  std::vector<Run> runs_;
};

std::unique_ptr<Kernel> make_packed_attention(const Call& call) {
#ifdef RINGMILL_BF16_DOT
  if (call.real("rounded", 0)) return make<PackedAttention<Bf16Pair>>(call);
#endif
  return make<PackedAttention<F32>>(call);
}

constexpr Entry kEntries[] = {{"packed_attention", make_packed_attention}};
