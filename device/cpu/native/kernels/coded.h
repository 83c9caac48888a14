// bf16 weights in 12 bits, without loss.
//
// A weight's high byte, its sign and most of its exponent, takes few values. A panel keeps the low bytes, and codes the
// high ones in 4 bits through a table of its 16 commonest. The others are escapes, listed apart and patched in before
// any multiply, so a coded panel gives the same bits as a plain one.
//
// A panel is a header, its escapes, padding to a cache line, and then units. A unit is three vectors, two of low bytes
// and one of codes, and decodes to four vectors of Bf16Pair.
constexpr int kUnitWeights = 2 * kVectorBytes;

struct Escape {
  std::uint32_t unit;
  std::uint8_t place, high;  // `place` is that of its low byte in the unit
  std::uint16_t unused = 0;
};

struct PanelHeader {
  std::uint8_t table[16];
  std::uint32_t escapes;  // not counting one that ends the list
  std::uint32_t coded;    // a panel with too many escapes holds plain pairs instead

  Index bytes() const { return round_up(sizeof(PanelHeader) + (escapes + 1) * sizeof(Escape), kCacheLine); }
};

// Where the low byte of a unit's weight lies. `interleave` works within each 16 bytes, as the instructions do.
constexpr int place_in_unit(int weight) {
  const int vector = weight / (kVectorBytes / 2), element = weight % (kVectorBytes / 2);
  return vector / 2 * kVectorBytes + element / 8 * 16 + vector % 2 * 8 + element % 8;
}

// It must be asked for every vector, in order.
class Coded {
 public:
  using Format = Bf16Pair;
  static constexpr bool kWholeStretches = true;

  explicit Coded(const PanelHeader* header)
      : table_(repeat_table(header->table)),
        data_(reinterpret_cast<const char*>(header) + header->bytes()),
        escape_(reinterpret_cast<const Escape*>(header + 1)) {}

  RINGMILL_INLINE Floats vector(int step, int v) {
    const int index = (step * kPanelVectors + v) % 4;
    if (index == 0) next_unit();
    const Bytes low = load<Bytes>(data_ + (index / 2 - 3) * kVectorBytes), high = index < 2 ? first_ : second_;
    return (Floats)(index % 2 ? interleave<1>(low, high) : interleave<0>(low, high));
  }
  void advance(int) {}

 private:
  RINGMILL_INLINE void next_unit() {
    const Bytes codes = load<Bytes>(data_ + 2 * kVectorBytes);
    first_ = lookup(table_, codes & 15);
    second_ = lookup(table_, (Bytes)((Shorts)codes >> 4) & 15);
    for (; __builtin_expect(escape_->unit == unit_, false); ++escape_) {
      const Bytes place = Bytes{} + escape_->place, high = Bytes{} + escape_->high;
      first_ = byte_numbers() == place ? high : first_;
      second_ = byte_numbers() + kVectorBytes == place ? high : second_;
    }
    data_ += 3 * kVectorBytes;
    ++unit_;
  }

  Bytes table_, first_{}, second_{};  // the unit's high bytes
  const char* data_;
  const Escape* escape_;
  std::uint32_t unit_ = 0;
};
