// The two ends of a matmul: what happens to a row of x before it is multiplied, and to a row of sums afterwards.

// Consecutive output rows that meet the same weights.
struct RowBlock {
  Index expert, row, rows;
};

// The rows of x or of the output. Where each head has weights of its own, a head's columns count as a row, and all the
// rows of one head come before those of the next.
struct RowsByHead {
  const View view;
  const Index heads, count, width;

  RowsByHead(const Call& call, const char* name)
      : view(call.tensor(name)),
        heads(call.optional("offsets") ? 1 : call.tensor("w").shape[0]),
        count(view.shape[0] * heads),
        width(view.shape[1] / heads) {}

  float* row(Index row) const {
    return heads == 1 ? view.row(row) : view.row(row % view.shape[0]) + row / view.shape[0] * width;
  }
};

// Reads the row of x behind an output row, normalises it if there is a `gain`, scales it if there are `input_scales`,
// permutes it if there is an `order`, and puts it into the layout that a weight format multiplies by.
class MatmulInput {
 public:
  explicit MatmulInput(const Call& call)
      : x_(call, "x"),
        gain_(call.optional("gain")),
        scales_(call.optional("input_scales")),
        order_(call.optional("order")),
        gather_(call.optional("gather")),
        eps_(gain_ ? call.real("eps") : 0) {}

  bool gathers() const { return bool(gather_); }
  Index depth() const { return x_.width; }
  Index scratch_bytes() const { return round_up(2 * depth() * sizeof(float), kCacheLine); }

  Index source_of(Index row) const { return gather_ ? std::clamp<Index>(gather_.integer(row), 0, x_.count - 1) : row; }
  bool is_masked(Index row) const { return gather_ && source_of(row) != gather_.integer(row); }

  // The row's chunks go `stride` bytes apart.
  void prepare(const WeightFormat& format, Index source, Index expert, float* scratch, char* to, Index stride) const {
    const float* x = x_.row(source);
    const Index count = depth();
    if (gain_) normalise(std::exchange(x, scratch), gain_.row(0), eps_, count, scratch);
    if (scales_) scale(std::exchange(x, scratch), scales_.row(scales_.shape[0] > 1 ? expert : 0), count, scratch);
    if (order_) permute(std::exchange(x, scratch + count), count, scratch + count);
    for (Index k = 0; k < count; k += format.chunk, to += stride)
      format.prepare(x + k, std::min(format.chunk, count - k), to);
  }

 private:
  static void scale(const float* x, const float* by, Index count, float* to) {
    for (Index k = 0; k < count; k += kLanes)
      store_some(to + k, count - k, load_some(x + k, count - k) * load_some(by + k, count - k));
  }

  // An order that moves whole heads is made of runs, which are copied a vector at a time.
  void permute(const float* x, Index count, float* to) const {
    constexpr std::uint32_t kRun = 32;
    for (Index k = 0; k < count;) {
      if (k + kRun <= count) {
        const auto* from = order_.at<std::uint32_t>(k);
        std::uint32_t scattered = from[0] > count - kRun;
        for (std::uint32_t j = 0; j < kRun; ++j) scattered |= from[j] - from[0] - j;
        if (!scattered) {
          std::memcpy(to + k, x + from[0], kRun * sizeof(float));
          k += kRun;
          continue;
        }
      }
      for (const Index stop = std::min<Index>(k + kRun, count); k < stop; ++k)
        to[k] = x[std::clamp<Index>(order_.integer(k), 0, count - 1)];
    }
  }

  const RowsByHead x_;
  const View gain_, scales_, order_, gather_;
  const float eps_;
};

// Applies the biases, the activation or the gate, the scale and the residual to a panel's sums, and writes them out.
class MatmulOutput {
 public:
  explicit MatmulOutput(const Call& call)
      : out_(call, "out"),
        bias_(call.optional("bias")),
        gate_bias_(call.optional("gate_bias")),
        residual_(call.optional("residual")),
        gated_(call.optional("gate")),
        by_expert_(call.optional("offsets")),
        scale_(call.real("scale")),
        sharpness_(call.real("sharpness", 1)),
        limit_(call.real("limit", kInfinity)),
        activation_(static_cast<Activation>(call.integer("activation"))) {}

  Index capacity() const { return out_.count; }
  Index heads() const { return out_.heads; }

  // A panel's results lie a row apart, which no hardware prefetcher follows.
  void prefetch(const RowBlock& block, Index panel) const {
    for (Index row = block.row; row < block.row + block.rows; ++row) {
      prefetch_floats(out_.row(row) + panel * kPanel, kPanel);
      if (residual_) prefetch_floats(residual_.row(row) + panel * kPanel, kPanel);
    }
  }

  // Columns past the weight's width were computed from padding, and are dropped here.
  void write(const MatmulInput& input, const RowBlock& block, Index panel, const float* sums,
             const float* gates) const {
    const Index first = panel * kPanel, columns = std::min<Index>(kPanel, out_.width - first);
    if (columns == kPanel && !gated_ && !by_expert_ && !input.gathers() && out_.heads == 1) {
      if (activation_ == Activation::kNone) return write_plain(block, first, sums, [](Floats x) { return x; });
      if (activation_ == Activation::kGeluErf)
        return write_plain(block, first, sums, [](Floats x) { return gelu_erf(x); });
      if (activation_ == Activation::kGeluTanh)
        return write_plain(block, first, sums, [](Floats x) { return gelu_tanh(x); });
    }
    for (Index r = 0; r < block.rows; ++r) {
      const Index row = block.row + r, bias_row = by_expert_ ? block.expert : row;
      if (input.is_masked(row)) {
        std::fill_n(out_.row(row) + first, columns, 0.0f);
        continue;
      }
      for (Index c = 0; c < columns; c += kLanes) {
        const Index column = first + c, left = columns - c;
        Floats value = load(sums + r * kPanel + c);
        if (bias_) value += load_some(bias_.row(bias_row) + column, left);
        if (gated_) {
          Floats gate = load(gates + r * kPanel + c);
          if (gate_bias_) gate += load_some(gate_bias_.row(bias_row) + column, left);
          if (activation_ == Activation::kClampedSilu) value = clamp(value, -limit_, limit_) + 1.0f;
          value *= activated(gate);
        } else {
          value = activated(value);
        }
        value *= scale_;
        if (residual_) value += load_some(residual_.row(row) + column, left);
        store_some(out_.row(row) + column, left, value);
      }
    }
  }

 private:
  // In the order of ACTIVATIONS in kinds/matmul.py.
  enum class Activation { kNone, kSilu, kRelu, kGeluTanh, kClampedSilu, kSquaredRelu, kGeluErf };

  // The same arithmetic with few branches. An encoder's K is so short that they would take a large share of its time.
  template <class Activate>
  void write_plain(const RowBlock block, Index first, const float* sums, Activate activate) const {
    const View out = out_.view, bias = bias_, residual = residual_;
    const float scale = scale_;
    for (Index row = block.row; row < block.row + block.rows; ++row, sums += kPanel) {
      RINGMILL_UNROLL for (Index c = 0; c < kPanel; c += kLanes) {
        Floats value = load(sums + c);
        if (bias) value += load(bias.row(row) + first + c);
        value = activate(value) * scale;
        if (residual) value += load(residual.row(row) + first + c);
        store(out.row(row) + first + c, value);
      }
    }
  }

  RINGMILL_INLINE Floats activated(Floats x) const {
    if (activation_ == Activation::kNone) return x;
    if (activation_ == Activation::kSilu) return silu(x);
    if (activation_ == Activation::kRelu) return larger(Floats{}, x);
    if (activation_ == Activation::kGeluTanh) return gelu_tanh(x);
    if (activation_ == Activation::kGeluErf) return gelu_erf(x);
    if (activation_ == Activation::kSquaredRelu) return x = larger(Floats{}, x), x * x;
    x = smaller(splat(limit_), x);
    return x / (exponential(x * -sharpness_) + 1.0f);
  }

  const RowsByHead out_;
  const View bias_, gate_bias_, residual_;
  const bool gated_, by_expert_;
  const float scale_, sharpness_, limit_;
  const Activation activation_;
};
