// Operations across the lanes of a vector.
template <class Vector, int... kIndex>
RINGMILL_INLINE Vector counting(std::integer_sequence<int, kIndex...>) {
  return Vector{kIndex...};
}
RINGMILL_INLINE Ints lane_numbers() { return counting<Ints>(std::make_integer_sequence<int, kLanes>()); }
RINGMILL_INLINE Bytes byte_numbers() { return counting<Bytes>(std::make_integer_sequence<int, kVectorBytes>()); }

// Lane i gets lane i ^ kApart.
template <int kApart, class Vector, int... kLane>
RINGMILL_INLINE Vector partners(Vector values, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(values, values, (kLane ^ kApart)...);
}
template <int kApart, class Vector>
RINGMILL_INLINE Vector partners(Vector values) {
  return partners<kApart>(values, std::make_integer_sequence<int, kLanes>());
}

template <int kApart = kLanes / 2, class Vector>
RINGMILL_INLINE auto sum_lanes(Vector values) {
  values += partners<kApart>(values);
  if constexpr (kApart > 1)
    return sum_lanes<kApart / 2>(values);
  else
    return values[0];
}

template <int kApart = kLanes / 2>
RINGMILL_INLINE float max_lanes(Floats values) {
  values = larger(partners<kApart>(values), values);
  if constexpr (kApart > 1)
    return max_lanes<kApart / 2>(values);
  else
    return values[0];
}

// The Hadamard transform of one vector.
template <int kApart = 1>
RINGMILL_INLINE Floats butterflies(Floats values) {
  values = mul_add(values, (lane_numbers() & kApart) != 0 ? splat(-1) : splat(1), partners<kApart>(values));
  if constexpr (2 * kApart < kLanes)
    return butterflies<2 * kApart>(values);
  else
    return values;
}

// Within each 16 bytes, the first (kHalf 0) or last eight of `low`, each followed by its fellow of `high`.
template <int kHalf, int... kByte>
RINGMILL_INLINE Bytes interleave(Bytes low, Bytes high, std::integer_sequence<int, kByte...>) {
  return __builtin_shufflevector(low, high,
                                 (kByte / 16 * 16 + kHalf * 8 + kByte % 16 / 2 + kByte % 2 * kVectorBytes)...);
}
template <int kHalf>
RINGMILL_INLINE Bytes interleave(Bytes low, Bytes high) {
  return interleave<kHalf>(low, high, std::make_integer_sequence<int, kVectorBytes>());
}

// Sixteen entries in the form that `lookup` takes.
template <int... kLane>
RINGMILL_INLINE Bytes repeat_table(const std::uint8_t* entries, std::integer_sequence<int, kLane...>) {
  return (Bytes)Words{load<std::uint32_t>(entries + kLane % 4 * 4)...};
}
RINGMILL_INLINE Bytes repeat_table(const std::uint8_t* entries) {
  return repeat_table(entries, std::make_integer_sequence<int, kLanes>());
}
