// The gather_in0 matmul: out = residual + scale * (x * w + bias), or silu(x * gate + gate_bias) * (x * w + bias).
//
// Phase 0 gathers the activation's shards into the form that the weight format multiplies by. In phase 1 an item is
// one weight shard times one block of rows. Weights are [experts, panels, steps, kPanel]; `offsets` says which rows go
// to which expert, and `gather` which row of x each of them is.
template <class Format>
class Matmul final : public Kernel {
 public:
  explicit Matmul(const Call& call)
      : Kernel(call),
        x_(call.tensor("x")),
        w_(call.tensor("w")),
        out_(call.tensor("out")),
        bias_(call.optional("bias")),
        gate_(call.optional("gate")),
        gate_bias_(call.optional("gate_bias")),
        residual_(call.optional("residual")),
        gather_(call.optional("gather")),
        offsets_(call.optional("offsets")),
        scale_(call.real("scale")),
        shard_panels_(call.whole("shard_width") / kPanel),
        shards_(ceil_div(w_.shape[1], shard_panels_)),
        words_(ceil_div(x_.shape[1], Format::kInputsPerWord)),
        steps_(ceil_div(words_, Format::kParts)),
        // An odd number of cache lines, so that the rows of a tile do not fall into one cache set.
        pitch_((ceil_div(steps_ * Format::kParts, 16) | 1) * 16) {
    phases = 2;
    shared_bytes = out_.shape[0] * pitch_ * sizeof(float);
    blocks_.reserve(w_.shape[0] + out_.shape[0] / kBlockRows + 1);
    if (!offsets_) weights = {(gate_ ? gate_ : w_).data, static_cast<std::size_t>(w_.shape[1] * w_.stride[1])};
  }

  Index plan(int phase, int) override {
    rows_ = live_rows(out_.shape[0]);
    if (phase == 0) return ceil_div(rows_, kGatherRows);
    blocks_.clear();
    for (Index expert = 0, row = 0; expert < w_.shape[0]; ++expert) {
      const Index end = offsets_ ? std::clamp<Index>(offsets_.integer(expert + 1), row, rows_) : rows_;
      if (end == row) continue;
      const Index size = round_up(ceil_div(end - row, ceil_div(end - row, kBlockRows)), kTileRows);
      for (; row < end; row += blocks_.back().rows) blocks_.push_back({expert, row, std::min(size, end - row)});
    }
    return blocks_.size() * shards_;
  }

  void run(int phase, Index item, Scratch scratch) const override {
    const Rows inputs{reinterpret_cast<float*>(scratch.shared), pitch_};
    if (phase == 0) return gather(item * kGatherRows, inputs);
    const Block& block = blocks_[item / shards_];
    const Index first = item % shards_ * shard_panels_;
    alignas(kCacheLine) float sums[kBlockRows * kPanel], gates[kBlockRows * kPanel];
    for (Index panel = first; panel < std::min(first + shard_panels_, w_.shape[1]); ++panel) {
      if (gate_) multiply(gate_, block, panel, inputs, gates);
      multiply(w_, block, panel, inputs, sums);
      finish(block, panel * kPanel, sums, gates);
    }
  }

 private:
  static constexpr Index kGatherRows = 8;
  static constexpr Index kBlockRows = round_up(96, kTileRows);
  static constexpr Index kStreamAhead = 2048;

  struct Block {
    Index expert, row, rows;
  };

  void gather(Index first, Rows inputs) const {
    for (Index row = first; row < std::min(first + kGatherRows, rows_); ++row) {
      const Index source = gather_ ? std::clamp<Index>(gather_.integer(row), 0, x_.shape[0] - 1) : row;
      std::fill(inputs[row] + words_ - 1, inputs[row] + steps_ * Format::kParts, 0.0f);  // K may end inside a step
      Format::prepare(x_.row(source), x_.shape[1], inputs[row]);
    }
  }

  void multiply(const View& w, const Block& block, Index panel, Rows inputs, float* sums) const {
    const char* data = w.at(block.expert, panel);
    // One pass streams the panel from memory. Several passes find it in cache, and meanwhile fetch the next one.
    const char* ahead = data + (passes_over_panel(block.rows) == 1 ? kStreamAhead : w.stride[1]);
    multiply_panel<Format>(block.rows, inputs.from(block.row), {data, w.stride[2], steps_, ahead}, {sums, kPanel});
  }

  // Columns past the weight's width were computed from padding, and are dropped here.
  void finish(const Block& block, Index first, const float* sums, const float* gates) const {
    const Index columns = std::min<Index>(kPanel, out_.shape[1] - first);
    for (Index r = 0; r < block.rows; ++r) {
      for (Index c = 0; c < columns; c += kLanes) {
        const Index column = first + c, left = columns - c;
        Floats value = load(sums + r * kPanel + c);
        if (bias_) value += load_some(bias_.row(column), left);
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

  const View x_, w_, out_, bias_, gate_, gate_bias_, residual_, gather_, offsets_;
  const float scale_;
  const Index shard_panels_, shards_, words_, steps_, pitch_;
  Index rows_ = 0;
  std::vector<Block> blocks_;
};

inline std::unique_ptr<Kernel> make_matmul(const Call& call) {
  using Made = std::unique_ptr<Kernel>;
  const Type type = call.tensor("w").type;
  if (type == Type::kF32) return Made(new Matmul<F32>(call));
  if (type == Type::kF16) return Made(new Matmul<F16>(call));
  if (type == Type::kBf16) return Made(new Matmul<Bf16>(call));
  if (type == Type::kBf16Pair) return Made(new Matmul<Bf16Pair>(call));
  throw std::invalid_argument("matmul weights must be floating point");
}
