// bf16 weights in 12 bits, without loss.
//
// A weight's high byte, which holds its sign and most of its exponent, takes few distinct values. A coded panel stores
// the low bytes as they are, and each high byte as a 4-bit index into a table of the panel's 16 commonest. A high byte
// that is not in the table is an escape. Escapes are listed separately and patched in before any multiply, so a coded
// panel gives the same bits as a plain one.
//
// A panel is laid out as a header, its escapes, padding to a cache line, and then units. A unit is three vectors: two
// of low bytes and one of indices. Each half of it, which is one vector of low bytes and one nibble of the
// indices, decodes to two vectors of Bf16Pair.
constexpr int kUnitWeights = 2 * kVectorBytes;

struct Escape {
  std::uint32_t half;        // of a unit, counted from the panel's start
  std::uint8_t place, high;  // where the weight's low byte lies in that half, and its true high byte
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

// The reader (see floats.h) of a coded panel. It decodes half a unit when asked for that half's first vector, and keeps
// its place in the list of escapes. So the caller must ask for vectors in pairs and in order, though it may skip pairs.
template <bool kEscapes = true>
class CodedReader {
 public:
  using Format = Bf16Pair;
  static constexpr bool kWholeTicksOnly = true;

  explicit CodedReader(const PanelHeader* header)
      : table_(repeat_table(header->table)),
        data_(reinterpret_cast<const char*>(header) + header->bytes()),
        escape_(reinterpret_cast<const Escape*>(header + 1)),
        until_escape_(escape_->half) {}

  RINGMILL_INLINE bool has_escape(Index steps) const { return until_escape_ < steps * kPanelVectors / 2; }
  RINGMILL_INLINE CodedReader<false> without_escapes() const { return {table_, data_}; }

  RINGMILL_INLINE Floats vector(int step, int v) {
    const int index = step * kPanelVectors + v, half = index / 2;
    const char* unit = data_ + half / 2 * 3 * kVectorBytes;
    if (index % 2) return (Floats)odd_;
    const Bytes high = high_bytes(unit, half);
    Bytes low = load<Bytes>(unit + half % 2 * kVectorBytes);
    RINGMILL_IN_REGISTER(low);
    odd_ = interleave<1>(low, high);
    return (Floats)interleave<0>(low, high);
  }

  // By whole units.
  RINGMILL_INLINE void advance(Index steps) {
    data_ += steps * kPanelVectors / 4 * 3 * kVectorBytes;
    until_escape_ -= steps * kPanelVectors / 2;
  }

 private:
  friend class CodedReader<true>;
  RINGMILL_INLINE CodedReader(Bytes table, const char* data) : table_(table), data_(data) {}

  RINGMILL_INLINE Bytes high_bytes(const char* unit, int half) {
    Bytes high = lookup(table_, (Bytes)(load<Shorts>(unit + 2 * kVectorBytes) >> half % 2 * 4) & 15);
    for (; kEscapes && __builtin_expect(until_escape_ <= half, false); ++escape_) {
      if (until_escape_ == half) high = byte_numbers() == Bytes{} + escape_->place ? Bytes{} + escape_->high : high;
      until_escape_ += escape_[1].half - escape_->half;
    }
    return high;
  }

  Bytes table_, odd_{};
  const char* data_;
  const Escape* escape_ = nullptr;
  Index until_escape_ = 0;  // halves from `data_` to the next escape
};
