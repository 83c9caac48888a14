// into[index[i]] = reduce(into[index[i]], scale[i] * source[i]), in order of i.
//
// `into` is any strided view [blocks, rows, groups, columns]: the first two axes number its rows and the last two its
// columns. An item takes some of its columns, or some of its rows, through every i. So duplicates need no atomics and
// always meet in one order.
class Reshuffle final : public Kernel {
 public:
  explicit Reshuffle(const Call& call)
      : Kernel(call),
        source_(call.tensor("source")),
        index_(call.tensor("index")),
        scale_(call.optional("scale")),
        into_(call.tensor("into")),
        reduce_(static_cast<Reduce>(call.whole("reduce"))),
        chunks_per_group_(ceil_div(into_.shape[3], kChunk)),
        dense_(is_dense(source_, 1) && is_dense(into_, 3)) {}

  Index plan(int, int workers) override {
    rows_ = live_rows(source_.shape[0]);
    // Many rows go whole, which reads longer runs. Each band walks the index, so narrow rows get few bands.
    const bool banded = dense_ && into_.shape[2] == 1 && rows_ >= kManyRows;
    bands_ = banded ? workers * std::clamp<Index>(into_.shape[3] / 64, 1, 8) : 0;
    if (banded) return bands_;
    const Index chunks = into_.shape[2] * chunks_per_group_;
    chunks_per_item_ = rows_ * source_.shape[1] < kWorthSharing ? std::max<Index>(chunks, 1) : 1;
    return chunks / chunks_per_item_;
  }

  void run(int, Index item, const Context&) const override {
    const Index targets = into_.shape[0] * into_.shape[1];
    if (bands_) return shuffle(0, 0, into_.shape[3], targets * item / bands_, targets * (item + 1) / bands_);
    for (Index chunk = item * chunks_per_item_; chunk < (item + 1) * chunks_per_item_; ++chunk) {
      const Index first = chunk % chunks_per_group_ * kChunk;
      shuffle(chunk / chunks_per_group_, first, std::min(kChunk, into_.shape[3] - first), 0, targets);
    }
  }

 private:
  enum class Reduce { kSum, kMax, kProd, kReplace };  // in the order of REDUCTIONS in workload.py
  static constexpr Index kChunk = 256, kRowsAhead = 4;
  static constexpr Index kWorthSharing = 2048, kManyRows = 512;

  static bool is_dense(const View& view, int axis) {
    return view.type == Type::kF32 && view.stride[axis] == sizeof(float);
  }

  // The first i from this one on whose target lies in the band, or rows_.
  Index next_in(Index i, Index low, Index high) const {
    while (i < rows_ && static_cast<std::uint64_t>(index_.integer(i) - low) >= static_cast<std::uint64_t>(high - low))
      ++i;
    return i;
  }

  char* target_of(Index i, Index group, Index first) const {
    const Index row = index_.integer(i);
    return into_.shape[0] == 1 ? into_.at(0, row, group, first)
                               : into_.at(row / into_.shape[1], row % into_.shape[1], group, first);
  }

  void shuffle(Index group, Index first, Index columns, Index low, Index high) const {
    for (Index i = next_in(0, low, high), next; i < rows_; i = next) {
      next = next_in(i + 1, low, high);
      const char* from = source_.at(i, group * into_.shape[3] + first);
      char* to = target_of(i, group, first);
      const float scale = scale_ ? *scale_.row(i) : 1.0f;
      Index c = 0;
      if (dense_) {
        // Rows lie far apart, in another core's cache, where the hardware prefetcher does not look.
        const Index ahead = bands_ && next < rows_ ? next : std::min(i + kRowsAhead, rows_ - 1);
        const char* later = from + (ahead - i) * source_.stride[0];
        const char* later_target = next < rows_ ? target_of(next, group, first) : to;
        for (; c + kLanes <= columns; c += kLanes) {
          __builtin_prefetch(later + c * sizeof(float));
          __builtin_prefetch(later_target + c * sizeof(float));
          const Floats value = load(from + c * sizeof(float)) * scale;
          char* target = to + c * sizeof(float);
          store(target, reduce_ == Reduce::kReplace ? value : combine(load(target), value));
        }
      }
      for (; c < columns; c += kLanes) {
        const Index count = std::min<Index>(kLanes, columns - c);
        char* target = to + c * into_.stride[3];
        Floats value = read(source_.type, from + c * source_.stride[1], source_.stride[1], count) * scale;
        if (reduce_ != Reduce::kReplace) value = combine(read(into_.type, target, into_.stride[3], count), value);
        write(into_.type, target, into_.stride[3], count, value);
      }
    }
  }

  RINGMILL_INLINE Floats combine(Floats old, Floats value) const {
    if (reduce_ == Reduce::kSum) return old + value;
    if (reduce_ == Reduce::kProd) return old * value;
    return old != old ? old : larger(old, value);
  }

  static RINGMILL_INLINE Floats read(Type type, const char* from, Index stride, Index count) {
    if (type == Type::kF32 && stride == sizeof(float)) return load_some(reinterpret_cast<const float*>(from), count);
    float values[kLanes] = {};
    for (Index lane = 0; lane < count; ++lane) values[lane] = read_number(type, from + lane * stride);
    return load(values);
  }

  static RINGMILL_INLINE void write(Type type, char* to, Index stride, Index count, Floats values) {
    if (type == Type::kF16) {  // it saturates: one infinite key would turn the rest of a conversation into NaN
      const Halves halves = to_halves(smaller(splat(kLargestHalf), larger(splat(-kLargestHalf), values)));
      if (stride == 2 && count == kLanes) return store(to, halves);
      for (Index lane = 0; lane < count; ++lane) store<std::uint16_t>(to + lane * stride, halves[lane]);
    } else if (type == Type::kBf16) {
      for (Index lane = 0; lane < count; ++lane) store(to + lane * stride, to_bf16(values[lane]));
    } else if (stride == sizeof(float)) {
      store_some(reinterpret_cast<float*>(to), count, values);
    } else {
      for (Index lane = 0; lane < count; ++lane) store<float>(to + lane * stride, values[lane]);
    }
  }

  const View source_, index_, scale_, into_;
  const Reduce reduce_;
  const Index chunks_per_group_;
  const bool dense_;
  Index rows_ = 0, chunks_per_item_ = 1, bands_ = 0;
};
