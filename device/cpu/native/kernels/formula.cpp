// Fused elementwise functions and reductions. A formula is a list of terms, each of which applies one function to
// tensors, constants or earlier terms.
//
// Tensors are [outer, middle, inner, length]. A worker takes one row through every term, so intermediate results
// stay in its cache. A term does the same arithmetic alone as in a longer formula, so fusing does not change any bit.
#include "kernels/panel.h"

class Formula final : public Kernel {
 public:
  explicit Formula(const Call& call) : Kernel(call) {
    for (Index t = 0; t < call.integer("terms"); ++t) {
      const std::string name = std::to_string(t) + ".";
      terms_.push_back({static_cast<Function>(call.integer(name + "function")), call.integer(name + "length"),
                        operand(call, name + "a"), operand(call, name + "b"), call.optional(name + "out")});
      pitch_ = std::max(pitch_, round_up(terms_.back().length, kLanes));
    }
    shape_ = call.tensors.begin()->second.shape;
    capacity_ = call.integer("capacity");
    rows_per_item_ = ceil_div(kItemElements, pitch_);
    own_bytes = (terms_.size() + 2) * pitch_ * sizeof(float);
  }

  Index plan(int, int) override {
    rows_ = shape_[0] * shape_[1] * shape_[2] * live_rows(capacity_) / capacity_;
    return ceil_div(rows_, rows_per_item_);
  }

  void run(int, Index item, const Context& context) const override {
    const Rows scratch{reinterpret_cast<float*>(context.own), pitch_};  // a row for each term, then for two operands
    for (Index row = item * rows_per_item_; row < std::min((item + 1) * rows_per_item_, rows_); ++row) {
      const Place place{row / shape_[2] / shape_[1], row / shape_[2] % shape_[1], row % shape_[2]};
      for (std::size_t t = 0; t < terms_.size(); ++t) {
        const Term& term = terms_[t];
        const Values a = fetch(term.a, place, scratch, terms_.size());
        evaluate(term, a, fetch(term.b, place, scratch, terms_.size() + 1), scratch[t]);
        if (term.out) write_out(term, place, scratch[t]);
      }
    }
  }

 private:
  // In the order of FUNCTIONS in formula.py.
  enum class Function { kAdd, kSubtract, kMultiply, kDivide, kSqrt, kExp, kMaximum, kMinimum, kSum, kMean, kMax, kMin };
  static constexpr Index kItemElements = 8192, kSumBlock = 1024;

  struct Operand {  // a tensor, or else an earlier term, or else a constant
    View tensor;
    Index term;
    float constant;
  };

  struct Term {
    Function function;
    Index length;
    Operand a, b;
    View out;

    Index width() const { return function >= Function::kSum ? 1 : length; }
  };

  // A row of numbers or, if `row` is null, the one number `only` broadcast along the row.
  struct Values {
    const float* row;
    float only;

    RINGMILL_INLINE Floats at(Index i, Index left) const { return row ? load_some(row + i, left) : splat(only); }
  };

  using Place = std::array<Index, 3>;

  static Operand operand(const Call& call, const std::string& name) {
    const bool is_term = call.numbers.contains(name + ".term"), is_constant = call.numbers.contains(name);
    return {call.optional(name), is_term ? call.integer(name + ".term") : -1, is_constant ? call.real(name) : 0};
  }

  Values fetch(const Operand& operand, Place place, Rows scratch, Index spare) const {
    const View& tensor = operand.tensor;
    if (!tensor && operand.term < 0) return {nullptr, operand.constant};
    if (!tensor) return {terms_[operand.term].width() == 1 ? nullptr : scratch[operand.term], *scratch[operand.term]};
    const char* from = tensor.at(place[0], place[1], place[2]);
    if (tensor.shape[3] == 1 || tensor.stride[3] == 0) return {nullptr, read_number(tensor.type, from)};
    if (tensor.type == Type::kF32 && tensor.stride[3] == sizeof(float))
      return {reinterpret_cast<const float*>(from), 0};
    for (Index i = 0; i < tensor.shape[3]; ++i)
      scratch[spare][i] = read_number(tensor.type, from + i * tensor.stride[3]);
    return {scratch[spare], 0};
  }

  static void write_out(const Term& term, Place place, const float* values) {
    char* to = term.out.at(place[0], place[1], place[2]);
    if (term.out.stride[3] == sizeof(float)) return void(std::memcpy(to, values, term.width() * sizeof(float)));
    for (Index i = 0; i < term.width(); ++i) store(to + i * term.out.stride[3], values[i]);
  }

  static void evaluate(const Term& term, Values a, Values b, float* out) {
    const Index length = term.length;
    for (Index i = 0; term.function < Function::kSum && i < length; i += kLanes) {
      store(out + i, apply(term.function, a.at(i, length - i), b.at(i, length - i)));
    }
    if (term.function == Function::kSum) *out = sum(a, length);
    if (term.function == Function::kMean) *out = sum(a, length) / length;
    if (term.function == Function::kMax) *out = highest(a, length, 1);
    if (term.function == Function::kMin) *out = -highest(a, length, -1);
  }

  static RINGMILL_INLINE Floats apply(Function function, Floats a, Floats b) {
    if (function == Function::kAdd) return a + b;
    if (function == Function::kSubtract) return a - b;
    if (function == Function::kMultiply) return a * b;
    if (function == Function::kDivide) return a / b;
    if (function == Function::kMaximum) return larger(b, a);  // a NaN in `a` stays
    if (function == Function::kMinimum) return smaller(b, a);
    if (function == Function::kExp) {  // `exponential` clamps its input; e^(a/2) squared covers all of float32
      const Floats root = exponential(a * 0.5f);
      return root * root;
    }
    for (int lane = 0; lane < kLanes; ++lane) a[lane] = std::sqrt(a[lane]);
    return a;
  }

  static RINGMILL_INLINE Floats padded(Values values, Index i, Index length, float rest) {
    const Floats some = values.at(i, length - i);
    return i + kLanes <= length ? some : lane_numbers() < static_cast<std::int32_t>(length - i) ? some : splat(rest);
  }

  // The blocks' sums are added in double precision, so that the error does not grow with the length.
  static double sum(Values values, Index length) {
    double total = 0;
    for (Index block = 0; block < length; block += kSumBlock) {
      Floats sums{};
      for (Index i = block; i < std::min(block + kSumBlock, length); i += kLanes) sums += padded(values, i, length, 0);
      total += sum_lanes(sums);
    }
    return total;
  }

  // The maximum of the values times `sign`, or NaN if any value is NaN.
  static float highest(Values values, Index length, float sign) {
    Floats peaks = splat(-kInfinity), is_nan{};
    for (Index i = 0; i < length; i += kLanes) {
      const Floats some = padded(values, i, length, -kInfinity * sign) * sign;
      peaks = larger(some, peaks);
      is_nan = some != some ? splat(1) : is_nan;
    }
    return max_lanes(is_nan) > 0 ? std::nanf("") : max_lanes(peaks);
  }

  std::vector<Term> terms_;
  std::array<Index, 4> shape_;
  Index pitch_ = kLanes, capacity_, rows_ = 0,
        rows_per_item_;  // `capacity_` is the first axis, which may not all be live
};

constexpr Entry kEntries[] = {{"formula", make<Formula>}};
