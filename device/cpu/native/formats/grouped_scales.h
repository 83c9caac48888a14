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

template <bool kWithOffset, int kCount = 1>
struct HalfScale : ScaleRows<1 + kWithOffset, 2, 0> {
  static constexpr int kGroups = kCount;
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

// Unsigned floats of 4 exponent bits and 3 of mantissa, halved because the levels are doubled. 0x7f counts as 0.
struct ByteFloats : ScaleRows<0, 2, 4> {
  static constexpr int kGroups = 4;
  static constexpr bool kOffsets = false;
  RINGMILL_INLINE Floats scale(int group) const {
    const Words byte = narrow(group), bits = byte & 0x7f;
    const Floats value = bits < 8 ? number(bits) * 0x1p-10f : (Floats)((bits << 20) + (119u << 23));
    return byte == 0x7f ? splat(0) : value;
  }
};

// A nibble n stands for the sub-scale (2n + 1) / kDivisor.
template <int kCount, int kDivisor>
struct OddScales : ScaleRows<1, 2, kCount / 2> {
  static constexpr int kGroups = kCount;
  static constexpr bool kOffsets = false;
  RINGMILL_INLINE Floats scale(int group) const {
    const Words nibble = this->narrow(group / 2) >> group % 2 * 4 & 15;
    return this->wide(0) * (1.0f / kDivisor) * this->number(2 * nibble + 1);
  }
};

// A sub-scale is stored plus 128.
template <int kCount>
struct SubScales : ScaleRows<1, 2, kCount> {
  static constexpr int kGroups = kCount;
  static constexpr bool kOffsets = false;
  RINGMILL_INLINE Floats scale(int group) const { return this->wide(0) * this->number(this->narrow(group) - 128); }
};

// With 4 bits, a group's sub-scale and its minimum share a byte. With 6, the first four of each have a byte, whose top
// bits belong to the last four, and those share a byte for the rest.
template <int kCount, int kBits>
struct SubScalesAndMins : ScaleRows<2, 2, kCount * kBits / 4> {
  static constexpr int kGroups = kCount;
  static constexpr bool kOffsets = true;
  RINGMILL_INLINE Floats scale(int group) const { return this->wide(0) * this->number(field(group, 0)); }
  RINGMILL_INLINE Floats offset(int group) const { return -this->wide(1) * this->number(field(group, 4)); }
  RINGMILL_INLINE Words field(int group, int at) const {
    if constexpr (kBits == 4) return this->narrow(group) >> at & 15;
    if (group < 4) return this->narrow(at + group) & 63;
    return (this->narrow(4 + group) >> at & 15) | (this->narrow(at + group - 4) >> 2 & 48);
  }
};

template <int kCount>
struct ZeroPoint : ScaleRows<1, 4, 1> {
  static constexpr int kGroups = kCount;
  static constexpr bool kOffsets = true;
  RINGMILL_INLINE Floats scale(int) const { return wide(0); }
  RINGMILL_INLINE Floats offset(int) const { return -wide(0) * number(narrow(0)); }
};
