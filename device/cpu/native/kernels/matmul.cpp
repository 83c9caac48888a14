// The gather_in0 matmul: out = residual + scale * activation(x * w + bias), or, if there is a gate,
// (x * w + bias) gated by activation(x * gate + gate_bias). A bias has a row for each expert if there are experts,
// and otherwise for each row of the output. `offsets` gives each expert's range of output rows, and `gather` gives the
// row of x behind each output row. Several matrices with no `offsets` are one for each head of x.
//
// Phase 0 gathers and prepares the rows of x. With only a few rows it is left out, and each worker prepares them for
// itself, which takes no longer than waiting for another to. In phase 1 an item is one weight shard times one block of
// rows.
//
// K is cut into sections at multiples of kSection. Each is summed from zero, and they are added in order. So where the
// shards are too few for the workers, each section can be an item, and the bits stay the same.
#include "kernels/weights.h"
#include "kernels/normalise.h"
#include "kernels/matmul_ends.h"

class Matmul final : public Kernel {
 public:
  explicit Matmul(const Call& call)
      : Kernel(call),
        input_(call),
        output_(call),
        offsets_(call.optional("offsets")),
        depth_(input_.depth()),
        sections_(ceil_div(depth_, kSection)),
        experts_(call.tensor("w").shape[0]),
        panels_(call.tensor("w").shape[1]),
        shard_panels_(call.integer("shard_width") / kPanel),
        shards_(ceil_div(panels_, shard_panels_)) {
    Index row_bytes = 0;
    for (const char* name : {"w", "gate"}) {
      const View w = call.optional(name);
      if (!w) continue;
      const WeightFormat& format = format_of(w);
      const bool shares = !operands_.empty() && operands_[0].format->prepare == format.prepare;
      const Index* shifts = call.optional(std::string(name) + "_shifts").at<Index>();
      const char* codebook = call.optional(std::string(name) + "_codebook").data;
      operands_.push_back(
          {w, shifts, codebook, &format, ceil_div(depth_, format.chunk) * format.row_bytes, shares ? 0 : row_bytes});
      row_bytes += shares ? 0 : operands_.back().row_bytes;
    }
    phases = 2;
    shared_bytes = std::max(output_.capacity() * row_bytes, sections_ > 1 ? kSplitBytes : 0);
    own_bytes = sizeof(Scratch) + input_.scratch_bytes() + kFewRows * row_bytes;
    blocks_.reserve(experts_ + output_.capacity() / 4 + 1);
    if (!offsets_) weights = {panel_at(operands_[0].weights, 0, 0), panel_at(operands_[0].weights, 0, panels_)};
  }

  Index plan(int phase, int workers) override {
    if (phase == 0) return plan_inputs(workers);
    const Index tiles = blocks_.size() * shards_;
    const bool fits = tiles * sections_ * kPartFloats * Index{sizeof(float)} <= kSplitBytes;
    split_ = own_inputs_ && shard_panels_ == 1 && workers > 1 && tiles < 4 * workers && fits ? sections_ : 1;
    if (split_ > 1) finished_sections_.reset(tiles);
    return tiles * split_;
  }

  void run(int phase, Index item, const Context& context) const override {
    if (phase == 0) return prepare_shared(item * gather_rows_, context);
    const Work work = work_of(item);
    const RowBlock& block = blocks_[work.block];
    const Work last = work_of(context.run_end - 1);
    const Place stop =
        interleaved_ || last.block == work.block ? Place{last.end - 1, last.section.end} : Place{panels_ - 1, depth_};
    if (!context.continues || (work.first == 0 && work.section.first == 0)) {
      for (const Operand& w : operands_)
        prefetcher(w, block, {work.first, work.section.first}, stop)
            .catch_up(at(w, block, {work.first, work.section.first}));
    }
    if (own_inputs_) prepare_own(block, context);
    if (split_ > 1) return run_section(work, item, stop, context);
    auto& sums = scratch(context).sums;
    for (Index panel = work.first; panel < work.end; ++panel) {
      if (block.rows > kDecodingRows) output_.prefetch(block, panel);
      for (std::size_t i = 0; i < operands_.size(); ++i)
        multiply(operands_[i], block, panel, work.section, stop, context, sums[i]);
      output_.write(input_, block, panel, sums[0], sums[1]);
    }
  }

  Index streamed_bytes(int phase, Index item, const Context& context) const override {
    if (phase == 0) return 0;
    const Work work = work_of(item);
    if (interleaved_ && work.block > 0 && context.continues) return 0;
    const RowBlock& block = blocks_[work.block];
    Index bytes = 0;
    for (const Operand& w : operands_)
      bytes += at(w, block, {work.end - 1, work.section.end}) - at(w, block, {work.first, work.section.first});
    return bytes;
  }

 private:
  static constexpr Index kFewRows = 4, kBlockRows = kMostRows, kSection = 1024;
  static constexpr Index kPartFloats = 2 * kFewRows * kPanel, kSplitBytes = 4 << 20;  // for the sums of split sections

  // The weights, or the gate.
  struct Operand {
    View weights;
    const Index* shifts;  // of paged experts: how many bytes from its place in `weights` each one now lies
    const char* codebook;
    const WeightFormat* format;
    Index row_bytes;  // of a whole row of prepared activations
    Index before;     // the bytes of each row that are the other operand's. Formats that prepare alike share them.

    Index shift(Index expert) const { return shifts ? shifts[expert] : 0; }
    Panel panel(Index expert, Index index, Index depth) const {
      Panel found = panel_of(weights, expert, index, depth, codebook);
      found.data += shift(expert);
      return found;
    }
  };

  struct Work {
    Index block, first, end;  // a block of rows, and some panels
    Section section;
  };

  struct Place {
    Index panel, k;
  };

  // The start of a worker's scratch. The input's scratch follows, and then the rows that it prepares for itself.
  struct alignas(kCacheLine) Scratch {
    float sums[2][kBlockRows * kPanel], part[kBlockRows * kPanel];
    Index prepared;  // tells which rows those are
  };

  static Scratch& scratch(const Context& context) { return *reinterpret_cast<Scratch*>(context.own); }
  static float* input_scratch(const Context& context) { return reinterpret_cast<float*>(&scratch(context) + 1); }

  Index plan_inputs(int workers) {
    const Index heads = output_.heads(), per_head = output_.capacity() / heads, rows = live_rows(per_head);
    // A narrow matrix has too few shards for the workers, so its rows are cut finer. The blocks that meet one shard are
    // then neighbouring items, and a worker reads that shard from memory only once.
    const Index most = std::clamp<Index>(heads * rows * shards_ / (4 * workers), 8, kBlockRows);
    interleaved_ = !offsets_ && heads == 1 && most < std::min(rows, kBlockRows);
    blocks_.clear();
    // A mesh's member has only some of the experts, so its rows need not start at 0.
    Index row = offsets_ ? std::clamp<Index>(offsets_.integer(0), 0, rows) : 0, tallest = 0;
    for (Index expert = 0; expert < experts_; ++expert) {
      if (!offsets_) row = expert * per_head;
      const Index end = offsets_ ? std::clamp<Index>(offsets_.integer(expert + 1), row, rows) : row + rows;
      if (end == row) continue;
      tallest = std::max(tallest, end - row);
      const Index size = round_up(ceil_div(end - row, ceil_div(end - row, most)), 8);
      for (; row < end; row += blocks_.back().rows) blocks_.push_back({expert, row, std::min(size, end - row)});
    }
    Index sources = input_.gathers() ? 0 : (heads - 1) * per_head + rows;
    for (row = 0; input_.gathers() && row < rows; ++row) sources = std::max(sources, input_.source_of(row) + 1);
    own_inputs_ = tallest <= kFewRows && (sources == 1 || !input_.gathers());
    gather_rows_ = std::clamp<Index>(sources / workers, 1, kFewRows);
    return own_inputs_ ? 0 : ceil_div(sources, gather_rows_);
  }

  // In 32 bits, since older processors take as long over a few 64-bit divisions as over a small item's multiplies.
  Work work_of(std::uint32_t item) const {
    const std::uint32_t tile = item / std::uint32_t(split_), inner = interleaved_ ? blocks_.size() : shards_;
    const Index shard = interleaved_ ? tile / inner : tile % inner, k = item % std::uint32_t(split_) * kSection;
    return {interleaved_ ? tile % inner : tile / inner,
            shard * shard_panels_,
            std::min((shard + 1) * shard_panels_, panels_),
            {k, split_ > 1 ? std::min(k + kSection, depth_) : depth_}};
  }

  // A block's prepared activations, [chunks, rows, row_bytes].
  char* inputs(const Operand& w, const RowBlock& block, const Context& context) const {
    if (own_inputs_) return context.own + sizeof(Scratch) + input_.scratch_bytes() + kFewRows * w.before;
    return context.shared + output_.capacity() * w.before + block.row * w.row_bytes;
  }
  bool shares_inputs(const Operand& w) const { return &w != &operands_[0] && !w.before; }

  void prepare_own(const RowBlock& block, const Context& context) const {
    const Index which = input_.gathers() ? block.rows : block.row;  // gathered rows are all copies of one
    if (std::exchange(scratch(context).prepared, which) == which && !context.first) return;
    for (const Operand& w : operands_) {
      for (Index r = 0; r < block.rows && !shares_inputs(w); ++r) {
        input_.prepare(*w.format, input_.source_of(block.row + r), block.expert, input_scratch(context),
                       inputs(w, block, context) + r * w.format->row_bytes, block.rows * w.format->row_bytes);
      }
    }
  }

  // Prepares `gather_rows_` rows of x. A row that is routed to several experts is prepared once, and then copied.
  void prepare_shared(Index first, const Context& context) const {
    for (const Operand& w : operands_) {
      if (shares_inputs(w)) continue;
      const WeightFormat& format = *w.format;
      struct {
        char* data;
        Index stride;  // from one chunk to the next
      } prepared[kFewRows] = {};
      for (const RowBlock& block : blocks_) {
        const Index begin = input_.gathers() ? block.row : std::max(block.row, first);
        const Index end =
            block.row + (input_.gathers() ? block.rows : std::min(block.rows, first + gather_rows_ - block.row));
        for (Index row = begin; row < end; ++row) {
          const Index source = input_.source_of(row), stride = block.rows * format.row_bytes;
          if (source < first || source >= first + gather_rows_) continue;
          char* to = inputs(w, block, context) + (row - block.row) * format.row_bytes;
          if (auto& earlier = prepared[source - first]; earlier.data) {
            for (Index chunk = 0; chunk * format.chunk < depth_; ++chunk)
              std::memcpy(to + chunk * stride, earlier.data + chunk * earlier.stride, format.row_bytes);
          } else {
            earlier = {to, stride};
            input_.prepare(format, source, block.expert, input_scratch(context), to, stride);
          }
        }
      }
    }
  }

  // About where a place's weights lie.
  const char* at(const Operand& w, const RowBlock& block, Place place) const {
    if (place.k == 0 || place.k == depth_)
      return panel_at(w.weights, block.expert, place.panel + (place.k > 0)) + w.shift(block.expert);
    const Panel panel = w.panel(block.expert, place.panel, depth_);
    return panel.data + panel.bytes * place.k / depth_;
  }

  WeightPrefetcher prefetcher(const Operand& w, const RowBlock& block, Place from, Place stop) const {
    // With several tiles, the first one reads a whole chunk of weights in a rush, so prefetching runs a chunk ahead.
    const Index lead = block.rows > kDecodingRows ? 16 << 10 : 0;
    // Memory is the limit for one row of floats, and for integers up to about five multiplies to a byte.
    const bool floats = w.weights.type <= Type::kBf16Pair;
    const Index multiplies = block.rows * depth_ * kPanel, bytes = w.weights.stride[1];
    const bool memory_bound = floats ? block.rows == 1 : multiplies <= 5 * bytes;
    // With one row of 8-bit weights, Zen 4's own prefetcher is up to a third faster if it is left alone.
    if (is_zen4 && !floats && multiplies <= bytes) return {nullptr, nullptr};
    return {at(w, block, from) + lead, at(w, block, stop), memory_bound};
  }

  // sums[rows, kPanel] = a block times some sections of a panel. The worker will probably read on until `stop`.
  void multiply(const Operand& w, const RowBlock& block, Index index, Section whole, Place stop, const Context& context,
                float* sums) const {
    const Panel panel = w.panel(block.expert, index, depth_);
    WeightPrefetcher ahead = prefetcher(w, block, {index, whole.first}, stop);
    for (Index k = whole.first; k < whole.end; k += kSection) {
      char* x = inputs(w, block, context) +
                std::uint32_t(k) / std::uint32_t(w.format->chunk) * block.rows * w.format->row_bytes;
      float* part = k == whole.first ? sums : scratch(context).part;
      w.format->multiply(block.rows, x, panel, {k, std::min(k + kSection, whole.end)}, part, ahead);
      if (part != sums) add(part, block.rows, sums);
    }
  }

  void run_section(const Work& work, Index item, Place stop, const Context& context) const {
    const RowBlock& block = blocks_[work.block];
    const auto part = [&](Index of, Index operand) {
      return reinterpret_cast<float*>(context.shared) + of * kPartFloats + operand * kFewRows * kPanel;
    };
    for (std::size_t i = 0; i < operands_.size(); ++i)
      multiply(operands_[i], block, work.first, work.section, stop, context, part(item, i));
    const Index tile = work.block * shards_ + work.first, first = tile * split_;
    if (!finished_sections_.finish(tile, split_)) return;
    for (std::size_t i = 0; i < operands_.size(); ++i) {
      for (Index other = first + 1; other < first + split_; ++other) add(part(other, i), block.rows, part(first, i));
    }
    output_.write(input_, block, work.first, part(first, 0), part(first, 1));
  }

  static void add(const float* part, Index rows, float* sums) {
    for (Index i = 0; i < rows * kPanel; i += kLanes) store(sums + i, load(sums + i) + load(part + i));
  }

  const MatmulInput input_;
  const MatmulOutput output_;
  const View offsets_;
  const Index depth_, sections_, experts_, panels_, shard_panels_, shards_;
  std::vector<Operand> operands_;

  // The plan of this step.
  std::vector<RowBlock> blocks_;
  bool own_inputs_ = false, interleaved_ = false;
  Index gather_rows_ = 1, split_ = 1;
  PartCounts finished_sections_;
};

constexpr Entry kEntries[] = {{"matmul", make<Matmul>}};
