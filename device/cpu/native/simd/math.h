// Arithmetic built on an instruction set's vocabulary. A lane's result never depends on its neighbours, or on which
// lane it is, except in the reductions.
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Loads and stores for the ragged end of a row: `count` may be anything above zero.
RINGMILL_INLINE Floats load_some(const float* from, Index count, float rest = 0) {
  if (count >= kLanes) return load(from);
  Floats values = splat(rest);
  std::memcpy(&values, from, count * sizeof(float));
  return values;
}

RINGMILL_INLINE void store_some(float* to, Index count, Floats values) {
  if (count >= kLanes) return store(to, values);
  std::memcpy(to, &values, count * sizeof(float));
}

RINGMILL_INLINE Ints lane_numbers() {
  static constexpr std::int32_t kNumbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

// Both return b if either is NaN.
RINGMILL_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
RINGMILL_INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }

RINGMILL_INLINE float sum_lanes(Floats values) {
  float sum = values[0];
  for (int lane = 1; lane < kLanes; ++lane) sum += values[lane];
  return sum;
}

RINGMILL_INLINE float max_lanes(Floats values) {
  float most = values[0];
  for (int lane = 1; lane < kLanes; ++lane) most = values[lane] > most ? values[lane] : most;
  return most;
}

// e^x to about two units in the last place. It is exactly 0 below -80, which keeps slow subnormal numbers out of the
// products that follow, and exactly 1 at 0.
RINGMILL_INLINE Floats exponential(Floats x) {
  const Floats bounded = smaller(splat(88.0f), larger(splat(-80.0f), x));
  const Floats shifted = mul_add(bounded, splat(1.44269504f), splat(0x1.8p23f));  // its low bits are round(x / ln 2)
  const Floats twos = shifted - 0x1.8p23f;
  const Floats rest = mul_add(twos, splat(2.12194440e-4f), mul_add(twos, splat(-0.693359375f), bounded));
  Floats series = splat(1.0f / 5040);
  for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = mul_add(series, rest, splat(term));
  }
  const Floats power = (Floats)(((Words)shifted + 127) << 23);
  return x < -80.0f ? Floats{} : series * power;
}

RINGMILL_INLINE Floats silu(Floats x) { return x / (exponential(-x) + 1.0f); }
