// Packs a checkpoint's rows, source[outputs, K], into panels, without changing their values. Padding is zero.

// Writes one panel as out[steps, kPanel]. A word is one weight, or two if they are bf16.
template <class Word>
void transpose_panel(const View& source, Index panel, Index steps, Word* out) {
  constexpr Index kAtOnce = 64;  // steps, so that the scattered writes stay in the first-level cache
  const Index columns = std::min<Index>(kPanel, source.shape[0] - panel * kPanel);
  const Index bytes = source.shape[1] * source.stride[1], whole = bytes / sizeof(Word);
  for (Index first = 0; first < steps; first += kAtOnce) {
    const Index end = std::min(first + kAtOnce, steps);
    std::memset(out + first * kPanel, 0, (end - first) * kPanel * sizeof(Word));
    for (Index column = 0; column < columns; ++column) {
      const char* row = source.at(panel * kPanel + column);
      for (Index step = first; step < std::min(end, whole); ++step) {
        out[step * kPanel + column] = load<Word>(row + step * sizeof(Word));
      }
      if (bytes % sizeof(Word) && whole >= first && whole < end) {
        out[whole * kPanel + column] = load<std::uint16_t>(row + bytes - 2);  // an odd K's last bf16
      }
    }
  }
}

// Packs fp32 or fp16 weights into out[panels, steps, kPanel].
class PackFloats final : public Kernel {
 public:
  explicit PackFloats(const Call& call) : Kernel(call), source_(call.tensor("source")), out_(call.tensor("out")) {}

  Index plan(int, int) override { return out_.shape[0]; }

  void run(int, Index panel, const Context&) const override {
    if (out_.type == Type::kF16) return transpose_panel(source_, panel, out_.shape[1], out_.at<std::uint16_t>(panel));
    transpose_panel(source_, panel, out_.shape[1], out_.at<std::uint32_t>(panel));
  }

 private:
  const View source_, out_;
};

// Packs bf16 weights into the panels of coded.h. `out` is the whole matrix, whose table of offsets earlier calls have
// filled in up to `first_panel`. Phase 0 picks each panel's table of high bytes, which fixes the panel's size. Phase 1
// writes the panels.
class PackBf16 final : public Kernel {
 public:
  explicit PackBf16(const Call& call)
      : Kernel(call),
        source_(call.tensor("source")),
        out_(call.tensor("out").data),
        offsets_(reinterpret_cast<Index*>(out_) + call.integer("first_panel")),
        coded_(kFastLookup && call.integer("coded")),
        steps_(round_up(ceil_div(source_.shape[1], 2), kStepsPerTick)),
        weights_(2 * steps_ * kPanel),
        headers_(ceil_div(source_.shape[0], kPanel)) {
    phases = 2;
    own_bytes = 2 * weights_;
  }

  Index plan(int phase, int) override {
    for (std::size_t panel = 0; phase == 1 && panel < headers_.size(); ++panel) {
      const PanelHeader& header = headers_[panel];
      offsets_[panel + 1] = offsets_[panel] + header.bytes() + (header.coded ? weights_ * 3 / 2 : weights_ * 2);
    }
    return headers_.size();
  }

  void run(int phase, Index panel, const Context& context) const override {
    PanelHeader& header = headers_[panel];
    if (phase == 0) return void(header = coded_ ? choose_table(panel) : PanelHeader{});
    char* out = out_ + offsets_[panel];
    store(out, header);
    char* plain = header.coded ? context.own : out + header.bytes();
    transpose_panel(source_, panel, steps_, reinterpret_cast<std::uint32_t*>(plain));
    if (header.coded) encode(header, reinterpret_cast<const std::uint16_t*>(plain), out);
  }

 private:
  static constexpr Index kWeightsPerEscape = 256;  // with more escapes, patching costs more than the bytes save

  PanelHeader choose_table(Index panel) const {
    std::uint32_t tallies[4][256] = {};  // four, so that equal neighbours do not wait for each other's stores
    const Index rows = std::min<Index>(kPanel, source_.shape[0] - panel * kPanel), depth = source_.shape[1];
    for (Index row = 0; row < rows; ++row) {
      const auto* values = source_.at<std::uint16_t>(panel * kPanel + row);
      for (Index k = 0; k < depth; ++k) ++tallies[k & 3][values[k] >> 8];
    }
    Index counts[256], escapes = weights_;
    for (int high = 0; high < 256; ++high) {
      counts[high] = Index{tallies[0][high]} + tallies[1][high] + tallies[2][high] + tallies[3][high];
    }
    counts[0] += weights_ - rows * depth;  // the padding
    PanelHeader header{};
    for (std::uint8_t& entry : header.table) {
      entry = std::max_element(counts, counts + 256) - counts;
      escapes -= std::exchange(counts[entry], 0);
    }
    header.coded = escapes * kWeightsPerEscape <= weights_;
    header.escapes = header.coded ? escapes : 0;
    return header;
  }

  void encode(const PanelHeader& header, const std::uint16_t* plain, char* out) const {
    constexpr std::uint8_t kEscaped = 16;
    std::uint8_t code_of[256];
    std::fill_n(code_of, 256, kEscaped);
    for (int code = 0; code < 16; ++code) code_of[header.table[code]] = code;
    auto* escape = reinterpret_cast<Escape*>(out + sizeof header);
    auto* to = reinterpret_cast<std::uint8_t*>(out + header.bytes());
    for (std::uint32_t unit = 0; unit < weights_ / kUnitWeights;
         ++unit, plain += kUnitWeights, to += 3 * kVectorBytes) {
      std::uint8_t codes[kUnitWeights];
      RINGMILL_UNROLL for (int i = 0; i < kUnitWeights; ++i) {
        const std::uint8_t place = place_in_unit(i), high = plain[i] >> 8;
        to[place] = plain[i];
        if ((codes[place] = code_of[high]) == kEscaped) [[unlikely]]
          *escape++ = {2 * unit + place / kVectorBytes, static_cast<std::uint8_t>(place % kVectorBytes), high};
      }
      store(to + kUnitWeights, (load<Bytes>(codes) & 15) | load<Bytes>(codes + kVectorBytes) << 4);
    }
    *escape = {std::numeric_limits<std::uint32_t>::max(), 0, 0};
  }

  const View source_;
  char* const out_;
  Index* const offsets_;
  const bool coded_;
  const Index steps_, weights_;
  mutable std::vector<PanelHeader> headers_;  // each item writes its own
};
