// bf16 weights in 12 bits, without loss.
//
// A weight's high byte, which holds its sign and most of its exponent, takes few distinct values. A coded panel stores
// the low bytes as they are, and each high byte as a 4-bit index into a table of the panel's 16 commonest. A high byte
// that is not in the table is an escape. Escapes are listed separately and patched in before any multiply, so a coded
// panel gives the same bits as a plain one.
//
// A panel is laid out as a header, its escapes, padding to a cache line, and then units. A unit is three vectors: two
// of low bytes and one of indices. It decodes to four vectors of Bf16Pair.
constexpr int kUnitWeights = 2 * kVectorBytes;

struct Escape {
  std::uint32_t unit;
  std::uint8_t place, high;  // where the weight's low byte lies in the unit, and its true high byte
  std::uint16_t unused = 0;
};

struct PanelHeader {
  std::uint8_t table[16];
  std::uint32_t escapes;  // how many follow, not counting the sentinel that ends the list
  std::uint32_t coded;    // 0 if the panel had too many escapes, and holds plain bf16 pairs instead

  Index bytes() const { return round_up(sizeof(PanelHeader) + (escapes + 1) * sizeof(Escape), kCacheLine); }
};

// Where the low byte of a unit's nth weight is stored. Decoding uses `interleave`, which works within groups of 16
// bytes, so the bytes are stored in the order that makes the weights come out in sequence.
constexpr int place_in_unit(int weight) {
  const int vector = weight / (kVectorBytes / 2), element = weight % (kVectorBytes / 2);
  return vector / 2 * kVectorBytes + element / 8 * 16 + vector % 2 * 8 + element % 8;
}

// The reader (see floats.h) of a coded panel. It decodes a unit when asked for that unit's first vector, and keeps its
// place in the list of escapes. So the caller must ask for every vector of the panel, in order, and skip none.
class CodedReader {
 public:
  using Format = Bf16Pair;
  static constexpr bool kWholeTicksOnly = true;

  explicit CodedReader(const PanelHeader* header)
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
