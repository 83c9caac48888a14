// Operations across the lanes of a vector.
template <class Vector, int... kIndex>
RINGMILL_INLINE Vector iota(std::integer_sequence<int, kIndex...>) {
  return Vector{kIndex...};
}
RINGMILL_INLINE Ints lane_numbers() { return iota<Ints>(std::make_integer_sequence<int, kLanes>()); }
RINGMILL_INLINE Bytes byte_numbers() { return iota<Bytes>(std::make_integer_sequence<int, kVectorBytes>()); }

// Lane i gets lane i ^ kApart.
template <int kApart, class Vector, int... kLane>
RINGMILL_INLINE Vector swap_lanes(Vector values, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(values, values, (kLane ^ kApart)...);
}
template <int kApart, class Vector>
RINGMILL_INLINE Vector swap_lanes(Vector values) {
  return swap_lanes<kApart>(values, std::make_integer_sequence<int, kLanes>());
}

template <int kApart = kLanes / 2, class Vector>
RINGMILL_INLINE auto sum_lanes(Vector values) {
  values += swap_lanes<kApart>(values);
  if constexpr (kApart > 1)
    return sum_lanes<kApart / 2>(values);
  else
    return values[0];
}

RINGMILL_INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }

template <int kApart = kLanes / 2>
RINGMILL_INLINE float max_lanes(Floats values) {
  values = larger(swap_lanes<kApart>(values), values);
  if constexpr (kApart > 1)
    return max_lanes<kApart / 2>(values);
  else
    return values[0];
}

template <int kHalf, class Vector, int... kLane>
RINGMILL_INLINE Vector zip(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(a, b, (kHalf * kLanes / 2 + kLane / 2 + kLane % 2 * kLanes)...);
}

// Lane i gets the largest lane of vector i modulo kCount. It takes far fewer shuffles than `max_lanes` of each.
template <int kCount>
RINGMILL_INLINE Ints max_of_each(Ints* vectors) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
  RINGMILL_UNROLL for (int half = kCount / 2; half > 0; half /= 2) {
    RINGMILL_UNROLL for (int i = 0; i < half; ++i) vectors[i] =
        larger(zip<0>(vectors[i], vectors[i + half], lanes), zip<1>(vectors[i], vectors[i + half], lanes));
  }
  static_assert(2 * kCount >= kLanes);
  return larger(vectors[0], swap_lanes<kCount % kLanes>(vectors[0]));
}

// Each round moves one bit of an element's row number into its lane number.
RINGMILL_INLINE void transpose(Floats (&rows)[kLanes]) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
  RINGMILL_UNROLL for (int done = 1; done < kLanes; done *= 2) {
    Floats next[kLanes];
    RINGMILL_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2], lanes);
      next[2 * i + 1] = zip<1>(rows[i], rows[i + kLanes / 2], lanes);
    }
    RINGMILL_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

// The Hadamard transform of one vector.
template <int kApart = 1>
RINGMILL_INLINE Floats butterflies(Floats values) {
  values = mul_add(values, (lane_numbers() & kApart) != 0 ? splat(-1) : splat(1), swap_lanes<kApart>(values));
  if constexpr (2 * kApart < kLanes)
    return butterflies<2 * kApart>(values);
  else
    return values;
}

// Alternates bytes of `low` and `high`, as x86's unpack instructions do. Within each group of 16 bytes, it takes the
// first eight of both if kHalf is 0, and the last eight if it is 1.
template <int kHalf, int... kByte>
RINGMILL_INLINE Bytes interleave(Bytes low, Bytes high, std::integer_sequence<int, kByte...>) {
  return __builtin_shufflevector(low, high,
                                 (kByte / 16 * 16 + kHalf * 8 + kByte % 16 / 2 + kByte % 2 * kVectorBytes)...);
}
template <int kHalf>
RINGMILL_INLINE Bytes interleave(Bytes low, Bytes high) {
  return interleave<kHalf>(low, high, std::make_integer_sequence<int, kVectorBytes>());
}

// Repeats a table of 16 bytes across a vector, which is the layout that `lookup` needs.
template <int... kLane>
RINGMILL_INLINE Bytes repeat_table(const std::uint8_t* entries, std::integer_sequence<int, kLane...>) {
  return (Bytes)Words{load<std::uint32_t>(entries + kLane % 4 * 4)...};
}
RINGMILL_INLINE Bytes repeat_table(const std::uint8_t* entries) {
  return repeat_table(entries, std::make_integer_sequence<int, kLanes>());
}
