// The gather_in0 matmul: out = residual + scale * activation(x * w + bias), times silu(x * gate + gate_bias) if there
// is a gate.
//
// Phase 0 gathers the activation's shards, normalises them if there is a `gain`, and puts them into the layout that the
// weight format multiplies by. In phase 1 an item is one weight shard times one block of rows. In a mixture of experts,
// `offsets` gives each expert's range of output rows, and `gather` gives the row of x behind each output row.
template <class Format>
class Matmul final : public Kernel {
 public:
  explicit Matmul(const Call& call)
      : Kernel(call),
        x_(call.tensor("x")),
        w_(call.tensor("w")),
        out_(call.tensor("out")),
        gain_(call.optional("gain")),
        bias_(call.optional("bias")),
        gate_(call.optional("gate")),
        gate_bias_(call.optional("gate_bias")),
        residual_(call.optional("residual")),
        gather_(call.optional("gather")),
        offsets_(call.optional("offsets")),
        scale_(call.real("scale")),
        eps_(gain_ ? call.real("eps") : 0),
        activation_(static_cast<Activation>(call.integer("activation"))),
        depth_(x_.shape[1]),
        panels_(w_.shape[1]),
        shard_panels_(call.integer("shard_width") / kPanel),
        shards_(ceil_div(panels_, shard_panels_)),
        row_bytes_(ceil_div(depth_, Format::kChunk) * Format::kRowBytes) {
    phases = 2;
    shared_bytes = out_.shape[0] * row_bytes_;
    own_bytes = depth_ * sizeof(float);
    blocks_.reserve(w_.shape[0] + out_.shape[0] / 4 + 1);
    if (!offsets_) {
      const View& first = gate_ ? gate_ : w_;
      weights = {panel_at(first, 0, 0), panel_at(first, 0, panels_)};
    }
  }

  Index plan(int phase, int workers) override {
    if (phase == 1) return blocks_.size() * shards_;
    const Index rows = live_rows(out_.shape[0]);
    // A narrow matrix has too few shards for the workers, so its rows are cut finer.
    const Index most = std::clamp<Index>(rows * shards_ / (4 * workers), 8, kBlockRows);
    blocks_.clear();
    // A mesh's member has only some of the experts, so its rows need not start at 0.
    Index row = offsets_ ? std::clamp<Index>(offsets_.integer(0), 0, rows) : 0;
    for (Index expert = 0; expert < w_.shape[0]; ++expert) {
      const Index end = offsets_ ? std::clamp<Index>(offsets_.integer(expert + 1), row, rows) : rows;
      if (end == row) continue;
      const Index size = round_up(ceil_div(end - row, ceil_div(end - row, most)), 8);
      for (; row < end; row += blocks_.back().rows) blocks_.push_back({expert, row, std::min(size, end - row)});
    }
    Index sources = gather_ ? 0 : rows;
    for (row = 0; gather_ && row < rows; ++row) sources = std::max(sources, source_of(row) + 1);
    return ceil_div(sources, kGatherRows);
  }

  void run(int phase, Index item, const Context& context) const override {
    if (phase == 0) return gather(item * kGatherRows, context);
    const Block& block = blocks_[item / shards_];
    const Index first = item % shards_ * shard_panels_, end = std::min(first + shard_panels_, panels_);
    const Index run_end = std::min(first + (context.run_end - item) * shard_panels_, panels_);
    alignas(kCacheLine) float sums[kBlockRows * kPanel], gates[kBlockRows * kPanel];
    for (Index panel = first; panel < end; ++panel) {
      const bool fresh = panel == first && (first == 0 || !context.continues);
      char* x = context.shared + block.row * row_bytes_;
      if (gate_) multiply(gate_, block, panel, run_end, fresh, x, gates);
      multiply(w_, block, panel, run_end, fresh, x, sums);
      finish(block, panel * kPanel, sums, gates);
    }
  }

 private:
  enum class Activation { kNone, kSilu, kRelu };  // in the order of ACTIVATIONS in workload.py
  static constexpr Index kGatherRows = 4;
  static constexpr Index kBlockRows = 128;

  struct Block {
    Index expert, row, rows;
  };

  Index source_of(Index row) const {
    return gather_ ? std::clamp<Index>(gather_.integer(row), 0, x_.shape[0] - 1) : row;
  }

  // Prepares kGatherRows rows of x. A row that is routed to several experts is prepared once, and then copied.
  void gather(Index first, const Context& context) const {
    struct {
      char* data;
      Index stride;  // from one chunk to the next
    } prepared[kGatherRows] = {};
    for (const Block& block : blocks_) {
      const Index begin = gather_ ? block.row : std::max(block.row, first);
      const Index end = gather_ ? block.row + block.rows : std::min(block.row + block.rows, first + kGatherRows);
      for (Index row = begin; row < end; ++row) {
        const Index source = source_of(row), stride = block.rows * Format::kRowBytes;
        if (source < first || source >= first + kGatherRows) continue;
        char* to = context.shared + block.row * row_bytes_ + (row - block.row) * Format::kRowBytes;
        if (auto& earlier = prepared[source - first]; earlier.data) {
          for (Index chunk = 0; chunk * Format::kChunk < depth_; ++chunk) {
            std::memcpy(to + chunk * stride, earlier.data + chunk * earlier.stride, Format::kRowBytes);
          }
        } else {
          earlier = {to, stride};
          prepare(x_.row(source), reinterpret_cast<float*>(context.own), to, stride);
        }
      }
    }
  }

  void prepare(const float* x, float* normed, char* to, Index stride) const {
    if (gain_) normalise(x, gain_.row(0), eps_, depth_, normed);
    for (Index k = 0; k < depth_; k += Format::kChunk, to += stride) {
      Format::prepare((gain_ ? normed : x) + k, std::min(Format::kChunk, depth_ - k), to);
    }
  }

  void multiply(const View& w, const Block& block, Index index, Index run_end, bool fresh, char* x, float* sums) const {
    const Panel panel = panel_of(w, block.expert, index, depth_);
    // With several tiles, the first one reads a whole chunk of weights in a rush, so prefetching runs a chunk ahead.
    const Index lead = block.rows > kDecodingRows ? 16 << 10 : 0;
    WeightPrefetcher prefetcher(panel.data + lead, panel_at(w, block.expert, run_end));
    if (fresh) prefetcher.catch_up(panel.data);
    Format::multiply(block.rows, x, panel, sums, prefetcher);
  }

  // Columns past the weight's width were computed from padding, and are dropped here.
  void finish(const Block& block, Index first, const float* sums, const float* gates) const {
    const Index columns = std::min<Index>(kPanel, out_.shape[1] - first);
    for (Index r = 0; r < block.rows; ++r) {
      if (gather_ && source_of(block.row + r) != gather_.integer(block.row + r)) {  // an index outside x is masked
        std::fill_n(out_.row(block.row + r) + first, columns, 0.0f);
        continue;
      }
      for (Index c = 0; c < columns; c += kLanes) {
        const Index column = first + c, left = columns - c;
        Floats value = load(sums + r * kPanel + c);
        if (bias_) value += load_some(bias_.row(column), left);
        if (activation_ == Activation::kSilu) value = silu(value);
        if (activation_ == Activation::kRelu) value = larger(Floats{}, value);
        if (gate_) {
          Floats gate = load(gates + r * kPanel + c);
          if (gate_bias_) gate += load_some(gate_bias_.row(column), left);
          value *= silu(gate);
        }
        value *= scale_;
        if (residual_) value += load_some(residual_.row(block.row + r) + column, left);
        store_some(out_.row(block.row + r) + column, left, value);
      }
    }
  }

  const View x_, w_, out_, gain_, bias_, gate_, gate_bias_, residual_, gather_, offsets_;
  const float scale_, eps_;
  const Activation activation_;
  const Index depth_, panels_, shard_panels_, shards_, row_bytes_;
  std::vector<Block> blocks_;
};
