// Arithmetic built on an instruction set's vocabulary. A lane's result never depends on its neighbours, or on which
// lane it is.
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Loads and stores that may be shorter than a vector, for the end of a row. `count` is the floats left, at least one.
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

// Both return b if either is NaN.
RINGMILL_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
RINGMILL_INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }

RINGMILL_INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffff); }

// Adding this to a float of magnitude under 2^22 rounds it to an integer, and leaves that in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;

// To nearest, ties to even.
RINGMILL_INLINE Floats round_to_bf16(Floats x) {
  const Words bits = (Words)x;
  return (Floats)((x != x ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

// e^x to about two units in the last place. It is exactly 0 below -80, which keeps slow subnormal numbers out of the
// products that follow, and exactly 1 at 0.
RINGMILL_INLINE Floats exponential(Floats x) {
  const Floats bounded = smaller(splat(88.0f), larger(splat(-80.0f), x));
  const Floats shifted = mul_add(bounded, splat(1.44269504f), splat(kRounder));  // its low bits are round(x / ln 2)
  const Floats twos = shifted - kRounder;
  const Floats rest = mul_add(twos, splat(2.12194440e-4f), mul_add(twos, splat(-0.693359375f), bounded));
  Floats series = splat(1.0f / 5040);
  for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = mul_add(series, rest, splat(term));
  }
  const Floats power = (Floats)(((Words)shifted + 127) << 23);
  return x < -80.0f ? Floats{} : series * power;
}

// 2^x for x <= 0, as precise as `exponential` and in two thirds of its instructions. It is exactly 0 below -115, and
// exactly 1 at 0. The terms are a minimax fit from -1/2 to 1/2.
RINGMILL_INLINE Floats two_to_the(Floats x) {
  const Floats shifted = x + (kRounder + 127);  // its low bits are the exponent of 2^round(x)
  const Floats rest = x - (shifted - (kRounder + 127));
  Floats series = splat(0.00132647274f);
  for (const float term : {0.00967151297f, 0.0555073375f, 0.240222421f, 0.693146978f, 1.0f}) {
    series = mul_add(series, rest, splat(term));
  }
  return x < -115.0f ? Floats{} : series * (Floats)((Words)shifted << 23);
}

RINGMILL_INLINE Floats silu(Floats x) { return x / (exponential(-x) + 1.0f); }

// GELU is max(x, 0) - |x| * P(z > |x|) for a normal z. The terms are a minimax fit of that chance's logarithm from 0 to
// 6, weighted so that the result is off by at most 1.3e-7.
RINGMILL_INLINE Floats gelu_erf(Floats x) {
  const Floats size = smaller(splat(6.0f), magnitude(x));
  Floats series = splat(2.65825545e-5f);
  for (const float term : {-0.000711074827f, 0.00788582897f, -0.0531053809f, -0.459001754f, -1.15112769f, -1.0f}) {
    series = mul_add(series, size, splat(term));
  }
  return mul_add(-size, two_to_the(series), larger(Floats{}, x));
}

// The approximation that decoders are trained with.
RINGMILL_INLINE Floats gelu_tanh(Floats x) {
  return x / (exponential(x * mul_add(x * x, splat(-0.0713548163f), splat(-1.59576912f))) + 1.0f);
}

// A NaN stays one.
RINGMILL_INLINE Floats clamp(Floats x, float low, float high) { return smaller(splat(high), larger(splat(low), x)); }

#ifndef RINGMILL_SHORT_DOT
RINGMILL_INLINE Words dot_shorts(Shorts a, Shorts b, Words sum) { return sum + pair_sums(a, b); }
#endif
