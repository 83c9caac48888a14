// Turns checkpoint rows, source[outputs, K], into panels, out[panels, steps, kPanel]. Padding is zero.
class Pack final : public Kernel {
 public:
  explicit Pack(const Call& call) : Kernel(call), source_(call.tensor("source")), out_(call.tensor("out")) {}

  Index plan(int, int) override { return out_.shape[0]; }

  void run(int, Index panel, Scratch) const override {
    out_.type == Type::kF16 ? transpose<std::uint16_t>(panel) : transpose<std::uint32_t>(panel);
  }

 private:
  template <class Word>
  void transpose(Index panel) const {
    constexpr Index kChunk = 64;  // steps at a time, so that the scattered writes stay in the first-level cache
    const Index columns = std::min<Index>(kPanel, source_.shape[0] - panel * kPanel);
    const Index bytes = source_.shape[1] * source_.stride[1], whole = bytes / sizeof(Word);
    Word* out = out_.at<Word>(panel);
    for (Index first = 0; first < out_.shape[1]; first += kChunk) {
      const Index end = std::min(first + kChunk, out_.shape[1]);
      std::memset(out + first * kPanel, 0, (end - first) * kPanel * sizeof(Word));
      for (Index column = 0; column < columns; ++column) {
        const char* row = source_.at(panel * kPanel + column);
        for (Index step = first; step < std::min(end, whole); ++step) {
          out[step * kPanel + column] = load<Word>(row + step * sizeof(Word));
        }
        if (end > whole) out[whole * kPanel + column] = load<std::uint16_t>(row + bytes - 2);  // an odd K's last bf16
      }
    }
  }

  const View source_, out_;
};
