// The ways in which a block of kGroups groups stores their scales. device/formats/grouped.py defines each.
//
// A column's header is kWides numbers of kWideBytes, and then kNarrows bytes. In a panel, each of those is a row of
// kPanel. `scale` and `offset` read them for one vector of columns: a weight is scale * code + offset.
template <int kWideCount, int kWideSize, int kNarrowCount>
struct ScaleRows {
  static constexpr int kWides = kWideCount, kWideBytes = kWideSize, kNarrows = kNarrowCount;
  static constexpr int kColumnBytes = kWides * kWideBytes + kNarrows, kBytes = kColumnBytes * kPanel;
  const char* header;
  int column;

  RINGMILL_INLINE Floats wide(int row) const {
    const char* at = header + (row * kPanel + column) * kWideBytes;
    return kWideBytes == 2 ? F16::decode(at) : F32::decode(at);
  }
  RINGMILL_INLINE Words narrow(int row) const {
    return widen_bytes(header + (kWides * kWideBytes + row) * kPanel + column);
  }
  static RINGMILL_INLINE Floats number(Words whole) { return __builtin_convertvector((Ints)whole, Floats); }
};

template <bool kWithOffset>
struct HalfScale : ScaleRows<1 + kWithOffset, 2, 0> {
  static constexpr int kGroups = 1;
  static constexpr bool kOffsets = kWithOffset;
  RINGMILL_INLINE Floats scale(int) const { return this->wide(0); }
  RINGMILL_INLINE Floats offset(int) const { return this->wide(1); }
};

struct PowerOfTwo : ScaleRows<0, 2, 1> {
  static constexpr int kGroups = 1;
  static constexpr bool kOffsets = false;
  // Halved, because the levels are doubled. The two smallest are subnormal, which is slow, and count as 0.
  RINGMILL_INLINE Floats scale(int) const { return (Floats)((Words)Larger()((Ints)narrow(0) - 1, Ints{}) << 23); }
};

// A sub-scale is stored plus 128.
template <int kCount>
struct SubScales : ScaleRows<1, 2, kCount> {
  static constexpr int kGroups = kCount;
  static constexpr bool kOffsets = false;
  RINGMILL_INLINE Floats scale(int group) const { return this->wide(0) * this->number(this->narrow(group) - 128); }
};

// With 4 bits, a group's sub-scale and its minimum share a byte.
template <int kCount, int kBits>
struct SubScalesAndMins : ScaleRows<2, 2, kCount * kBits / 4> {
  static constexpr int kGroups = kCount;
  static constexpr bool kOffsets = true;
  RINGMILL_INLINE Floats scale(int group) const {
    return this->wide(0) * this->number(kBits == 4 ? this->narrow(group) & 15 : this->narrow(group));
  }
  RINGMILL_INLINE Floats offset(int group) const {
    return -this->wide(1) * this->number(kBits == 4 ? this->narrow(group) >> 4 : this->narrow(kCount + group));
  }
};

template <int kCount>
struct ZeroPoint : ScaleRows<1, 4, 1> {
  static constexpr int kGroups = kCount;
  static constexpr bool kOffsets = true;
  RINGMILL_INLINE Floats scale(int) const { return wide(0); }
  RINGMILL_INLINE Floats offset(int) const { return -wide(0) * number(narrow(0)); }
};
