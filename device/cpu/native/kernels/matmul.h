// The gather_in0 matmul: out = residual + scale * activation(x * w + bias), or, if there is a gate,
// (x * w + bias) gated by activation(x * gate + gate_bias). A bias has a row for each expert if there are experts,
// and otherwise for each row of the output.
//
// Phase 0 gathers the activation's shards, normalises them if there is a `gain`, permutes them if there is an `order`,
// and puts them into the layout that the weight format multiplies by. In phase 1 an item is one weight shard times one
// block of rows. In a mixture of experts, `offsets` gives each expert's range of output rows, and `gather` gives the
// row of x behind each output row.
class Matmul final : public Kernel {
 public:
  explicit Matmul(const Call& call)
      : Kernel(call),
        x_(call.tensor("x")),
        out_(call.tensor("out")),
        gain_(call.optional("gain")),
        order_(call.optional("order")),
        residual_(call.optional("residual")),
        gather_(call.optional("gather")),
        offsets_(call.optional("offsets")),
        scale_(call.real("scale")),
        eps_(gain_ ? call.real("eps") : 0),
        sharpness_(call.real("sharpness", 1)),
        limit_(call.real("limit", kInfinity)),
        activation_(static_cast<Activation>(call.integer("activation"))),
        depth_(x_.shape[1]),
        w_(call.tensor("w"), call.optional("bias"), depth_),
        gate_(call.optional("gate"), call.optional("gate_bias"), depth_),
        experts_(w_.weights.shape[0]),
        panels_(w_.weights.shape[1]),
        shard_panels_(call.integer("shard_width") / kPanel),
        shards_(ceil_div(panels_, shard_panels_)) {
    phases = 2;
    shared_bytes = out_.shape[0] * w_.row_bytes;
    if (gate_ && gate_.format->prepare != w_.format->prepare) {
      gate_.inputs_at = shared_bytes;
      shared_bytes += out_.shape[0] * gate_.row_bytes;
    }
    own_bytes = 2 * depth_ * sizeof(float);
    blocks_.reserve(experts_ + out_.shape[0] / 4 + 1);
    if (!offsets_) {
      const View& first = gate_ ? gate_.weights : w_.weights;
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
    for (Index expert = 0; expert < experts_; ++expert) {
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
    if (phase == 0) {
      if (gate_.inputs_at) gather(gate_, item * kGatherRows, context);
      return gather(w_, item * kGatherRows, context);
    }
    const Block& block = blocks_[item / shards_];
    const Index first = item % shards_ * shard_panels_, end = std::min(first + shard_panels_, panels_);
    const Index run_end = std::min(first + (context.run_end - item) * shard_panels_, panels_);
    alignas(kCacheLine) float sums[kBlockRows * kPanel], gates[kBlockRows * kPanel];
    for (Index panel = first; panel < end; ++panel) {
      const bool fresh = panel == first && (first == 0 || !context.continues);
      if (gate_) multiply(gate_, block, panel, run_end, fresh, context, gates);
      multiply(w_, block, panel, run_end, fresh, context, sums);
      finish(block, panel * kPanel, sums, gates);
    }
  }

  Index streamed_bytes(int phase, Index item, const Context&) const override {
    if (phase == 0) return 0;
    const Index expert = blocks_[item / shards_].expert;
    const Index first = item % shards_ * shard_panels_, end = std::min(first + shard_panels_, panels_);
    const auto bytes = [&](const View& w) { return w ? panel_at(w, expert, end) - panel_at(w, expert, first) : 0; };
    return bytes(w_.weights) + bytes(gate_.weights);
  }

 private:
  enum class Activation { kNone, kSilu, kRelu, kGelu, kClampedSilu };  // in the order of ACTIVATIONS in workload.py
  static constexpr Index kGatherRows = 4;
  static constexpr Index kBlockRows = 128;

  struct Block {
    Index expert, row, rows;
  };

  // The weights, or the gate.
  struct Operand {
    View weights, bias;
    const WeightFormat* format;
    Index row_bytes;      // of a whole row of prepared activations
    Index inputs_at = 0;  // where those begin in the shared scratch. Formats that prepare alike share them.

    Operand(const View& weights, const View& bias, Index depth)
        : weights(weights),
          bias(bias),
          format(&format_of(weights)),
          row_bytes(ceil_div(depth, format->chunk) * format->row_bytes) {}
    explicit operator bool() const { return bool(weights); }
    char* inputs(const Block& block, const Context& context) const {
      return context.shared + inputs_at + block.row * row_bytes;
    }
  };

  Index source_of(Index row) const {
    return gather_ ? std::clamp<Index>(gather_.integer(row), 0, x_.shape[0] - 1) : row;
  }

  // Prepares kGatherRows rows of x. A row that is routed to several experts is prepared once, and then copied.
  void gather(const Operand& w, Index first, const Context& context) const {
    const WeightFormat& format = *w.format;
    struct {
      char* data;
      Index stride;  // from one chunk to the next
    } prepared[kGatherRows] = {};
    for (const Block& block : blocks_) {
      const Index begin = gather_ ? block.row : std::max(block.row, first);
      const Index end = gather_ ? block.row + block.rows : std::min(block.row + block.rows, first + kGatherRows);
      for (Index row = begin; row < end; ++row) {
        const Index source = source_of(row), stride = block.rows * format.row_bytes;
        if (source < first || source >= first + kGatherRows) continue;
        char* to = w.inputs(block, context) + (row - block.row) * format.row_bytes;
        if (auto& earlier = prepared[source - first]; earlier.data) {
          for (Index chunk = 0; chunk * format.chunk < depth_; ++chunk) {
            std::memcpy(to + chunk * stride, earlier.data + chunk * earlier.stride, format.row_bytes);
          }
        } else {
          earlier = {to, stride};
          prepare(format, x_.row(source), reinterpret_cast<float*>(context.own), to, stride);
        }
      }
    }
  }

  void prepare(const WeightFormat& format, const float* x, float* scratch, char* to, Index stride) const {
    if (gain_) normalise(std::exchange(x, scratch), gain_.row(0), eps_, depth_, scratch);
    if (order_) {
      for (Index k = 0; k < depth_; ++k) scratch[depth_ + k] = x[std::clamp<Index>(order_.integer(k), 0, depth_ - 1)];
      x = scratch + depth_;
    }
    for (Index k = 0; k < depth_; k += format.chunk, to += stride)
      format.prepare(x + k, std::min(format.chunk, depth_ - k), to);
  }

  void multiply(const Operand& w, const Block& block, Index index, Index run_end, bool fresh, const Context& context,
                float* sums) const {
    const Panel panel = panel_of(w.weights, block.expert, index, depth_);
    // With several tiles, the first one reads a whole chunk of weights in a rush, so prefetching runs a chunk ahead.
    const Index lead = block.rows > kDecodingRows ? 16 << 10 : 0;
    WeightPrefetcher prefetcher(panel.data + lead, panel_at(w.weights, block.expert, run_end));
    if (fresh) prefetcher.catch_up(panel.data);
    w.format->multiply(block.rows, w.inputs(block, context), panel, sums, prefetcher);
  }

  // Columns past the weight's width were computed from padding, and are dropped here.
  void finish(const Block& block, Index first, const float* sums, const float* gates) const {
    const Index columns = std::min<Index>(kPanel, out_.shape[1] - first);
    for (Index r = 0; r < block.rows; ++r) {
      if (gather_ && source_of(block.row + r) != gather_.integer(block.row + r)) {  // an index outside x is masked
        std::fill_n(out_.row(block.row + r) + first, columns, 0.0f);
        continue;
      }
      const float *bias = bias_of(w_, block, r), *gate_bias = bias_of(gate_, block, r);
      for (Index c = 0; c < columns; c += kLanes) {
        const Index column = first + c, left = columns - c;
        Floats value = load(sums + r * kPanel + c);
        if (bias) value += load_some(bias + column, left);
        if (gate_) {
          Floats gate = load(gates + r * kPanel + c);
          if (gate_bias) gate += load_some(gate_bias + column, left);
          if (activation_ == Activation::kClampedSilu) value = clamp(value, -limit_, limit_) + 1.0f;
          value *= activated(gate);
        } else {
          value = activated(value);
        }
        value *= scale_;
        if (residual_) value += load_some(residual_.row(block.row + r) + column, left);
        store_some(out_.row(block.row + r) + column, left, value);
      }
    }
  }

  const float* bias_of(const Operand& w, const Block& block, Index r) const {
    if (!w.bias) return nullptr;
    return w.bias.row(offsets_ ? block.expert : block.row + r);
  }

  RINGMILL_INLINE Floats activated(Floats x) const {
    if (activation_ == Activation::kNone) return x;
    if (activation_ == Activation::kSilu) return silu(x);
    if (activation_ == Activation::kRelu) return larger(Floats{}, x);
    if (activation_ == Activation::kGelu) return gelu(x);
    x = smaller(splat(limit_), x);
    return x / (exponential(x * -sharpness_) + 1.0f);
  }

  const View x_, out_, gain_, order_, residual_, gather_, offsets_;
  const float scale_, eps_, sharpness_, limit_;
  const Activation activation_;
  const Index depth_;
  Operand w_, gate_;
  const Index experts_, panels_, shard_panels_, shards_;
  std::vector<Block> blocks_;
};
