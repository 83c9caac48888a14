#include "kernels/weights.h"
#include "kernels/normalise.h"

// Kernels that make each output row from one input row.
class RowKernel : public Kernel {
 public:
  explicit RowKernel(const Call& call) : Kernel(call), out_(call.tensor("out")) {}

  Index plan(int, int) final {
    rows_ = live_rows(out_.shape[0]);
    return lanes ? lanes : ceil_div(rows_, kRowsPerItem);
  }

  void run(int, Index item, const Context&) const final {
    const Index first = lanes ? 0 : item * kRowsPerItem, end = lanes ? rows_ : std::min(first + kRowsPerItem, rows_);
    const Heads heads = lanes ? Heads{item, lanes} : Heads{0, 1};
    for (Index row = first; row < end; ++row) make_row(row, out_.row(row), out_.shape[1], heads);
  }

 protected:
  struct Heads {
    Index first, stride;
  };

 private:
  static constexpr Index kRowsPerItem = 4;
  virtual void make_row(Index row, float* out, Index width, Heads heads) const = 0;

  const View out_;
  Index rows_ = 0;
};

// An embedding is a column of a matmul's weights, so that tied embeddings are stored once. On a mesh the weights hold
// only the ids from `first` on, and an id that they do not hold gives zeros.
class Embedding final : public RowKernel {
 public:
  explicit Embedding(const Call& call)
      : RowKernel(call),
        ids_(call.tensor("ids")),
        table_(call.tensor("w")),
        codebook_(call.optional("w_codebook")),
        format_(format_of(table_)),
        first_(call.integer("first")),
        vocab_(call.integer("vocab")),
        scale_(call.real("scale")) {}

 private:
  void make_row(Index row, float* out, Index width, Heads) const override {
    const Index id = ids_.integer(row) - first_;
    if (id < 0 || id >= vocab_) return std::fill(out, out + width, 0.0f);
    format_.read_column(panel_of(table_, 0, id / kPanel, width, codebook_.data), id % kPanel, out);
    for (Index k = 0; k < width; ++k) out[k] *= scale_;
  }

  const View ids_, table_, codebook_;
  const WeightFormat& format_;
  const Index first_, vocab_;
  const float scale_;
};

// Each run of a row that is as wide as the gain is normalised on its own.
class RmsNorm final : public RowKernel {
 public:
  explicit RmsNorm(const Call& call)
      : RowKernel(call),
        x_(call.tensor("x")),
        gain_(call.tensor("gain")),
        residual_(call.optional("residual")),
        eps_(call.real("eps")),
        scale_(call.real("scale", 1)) {}

 private:
  void make_row(Index row, float* out, Index width, Heads heads) const override {
    const Index dim = gain_.shape[0];
    const float *residual = residual_ ? residual_.row(row) : nullptr, scale = scale_;
    for (Index head = heads.first * dim; head < width; head += heads.stride * dim) {
      normalise(x_.row(row) + head, gain_.row(0), eps_, dim, out + head);
      for (Index c = head; residual && c < head + dim; ++c) out[c] += residual[c];
      for (Index c = head; scale != 1 && c < head + dim; ++c) out[c] *= scale;
    }
  }

  const View x_, gain_, residual_;
  const float eps_, scale_;
};

// The mean is taken out before squaring, since the mean of the squares less the square of the mean can lose every
// digit.
class LayerNorm final : public RowKernel {
 public:
  explicit LayerNorm(const Call& call)
      : RowKernel(call),
        x_(call.tensor("x")),
        gain_(call.tensor("gain")),
        bias_(call.optional("bias")),
        eps_(call.real("eps")) {}

 private:
  void make_row(Index row, float* out, Index width, Heads) const override {
    const float *x = x_.row(row), *gain = gain_.row(0), *bias = bias_.row(0);
    const float mean = sum(x, width, 0, [](Floats values) { return values; }) / width;
    const float squares = sum(x, width, mean, [&](Floats values) { return (values - mean) * (values - mean); });
    const float inverse = 1 / std::sqrt(squares / width + eps_);
    const auto write = [&](Index c, Index left) {
      const Floats scaled = (load_some(x + c, left) - mean) * inverse * load_some(gain + c, left);
      store_some(out + c, left, bias ? scaled + load_some(bias + c, left) : scaled);
    };
    Index c = 0;
    for (; c + kLanes <= width; c += kLanes) write(c, kLanes);
    if (c < width) write(c, width - c);
  }

  // The sum of term(x). Lanes past the end hold `rest`, whose term must be zero.
  template <class Term>
  static RINGMILL_INLINE float sum(const float* x, Index width, float rest, Term term) {
    Floats total{};
    Index c = 0;
    for (; c + kLanes <= width; c += kLanes) total += term(load(x + c));
    return sum_lanes(c < width ? total + term(load_some(x + c, width - c, rest)) : total);
  }

  const View x_, gain_, bias_;
  const float eps_;
};

// The gain is as wide as a row, or as one of the groups that are normalised.
class GatedNorm final : public RowKernel {
 public:
  explicit GatedNorm(const Call& call)
      : RowKernel(call),
        x_(call.tensor("x")),
        gate_(call.tensor("gate")),
        gain_(call.tensor("gain")),
        eps_(call.real("eps")),
        groups_(call.integer("groups")),
        gate_first_(call.integer("gate_first")) {}

 private:
  void make_row(Index row, float* out, Index width, Heads) const override {
    const float *x = x_.row(row), *gate = gate_.row(row);
    if (gate_first_) apply(gate, x, width, out), x = out;
    for (Index c = 0, dim = width / groups_; c < width; c += dim)
      normalise(x + c, gain_.row(c % gain_.shape[0]), eps_, dim, out + c);
    if (!gate_first_) apply(gate, out, width, out);
  }

  static void apply(const float* gate, const float* x, Index width, float* out) {
    for (Index c = 0; c < width; c += kLanes) {
      store_some(out + c, width - c, load_some(x + c, width - c) * silu(load_some(gate + c, width - c)));
    }
  }

  const View x_, gate_, gain_;
  const float eps_;
  const Index groups_;
  const bool gate_first_;
};

// A row is the cosines of its position's angles, then the sines.
class RopeAngles final : public RowKernel {
 public:
  explicit RopeAngles(const Call& call)
      : RowKernel(call),
        positions_(call.tensor("positions")),
        frequencies_(call.tensor("frequencies")),
        scale_(call.real("scale")) {}

 private:
  void make_row(Index row, float* out, Index width, Heads) const override {
    for (Index i = 0; i < width / 2; ++i) {
      const float angle = static_cast<float>(positions_.integer(row)) * *frequencies_.row(i);
      out[i] = std::cos(angle) * scale_;
      out[width / 2 + i] = std::sin(angle) * scale_;
    }
  }

  const View positions_, frequencies_;
  const float scale_;
};

// Rotates as much of each head as there are angles for. Element i of that part's first half pairs with element i of its
// second half.
class Rope final : public RowKernel {
 public:
  explicit Rope(const Call& call)
      : RowKernel(call), x_(call.tensor("x")), angles_(call.tensor("angles")), head_dim_(call.integer("head_dim")) {}

 private:
  void make_row(Index row, float* out, Index width, Heads heads) const override {
    const Index half = angles_.shape[1] / 2;
    const float *x = x_.row(row), *angles = angles_.row(row);
    for (Index head = heads.first * head_dim_; head < width; head += heads.stride * head_dim_) {
      std::copy(x + head + 2 * half, x + head + head_dim_, out + head + 2 * half);
      for (Index i = 0; i < half; i += kLanes) {
        const Index left = half - i;
        const Floats a = load_some(x + head + i, left), b = load_some(x + head + half + i, left);
        const Floats cosine = load_some(angles + i, left), sine = load_some(angles + half + i, left);
        store_some(out + head + i, left, a * cosine - b * sine);
        store_some(out + head + half + i, left, b * cosine + a * sine);
      }
    }
  }

  const View x_, angles_;
  const Index head_dim_;
};

constexpr Entry kEntries[] = {{"embedding", make<Embedding>},    {"rms_norm", make<RmsNorm>},
                              {"layer_norm", make<LayerNorm>},   {"gated_norm", make<GatedNorm>},
                              {"rope_angles", make<RopeAngles>}, {"rope", make<Rope>}};
