// The q8 KV cache, which device/formats/kv.py defines. A head of a token's keys or values gets a Hadamard rotation, and
// is then stored as signed bytes with one scale.
struct Int8 : FloatInput {
  static constexpr int kBytes = 1;
  static RINGMILL_INLINE Floats decode(const char* w) { return __builtin_convertvector(widen_signed_bytes(w), Floats); }
};

// A head is rotated in blocks of the largest power of two that divides its width, which is a multiple of 16.
constexpr Index rotation_block(Index dim) { return dim & -dim; }

// Doing this twice gives the original values times rotation_block(dim).
inline void rotate_head(float* x, Index dim) {
  for (Index d = 0; d < dim; d += kLanes) store(x + d, butterflies(load(x + d)));
  for (Index apart = kLanes; apart < rotation_block(dim); apart *= 2) {
    for (Index d = 0; d < dim; d += kLanes) {
      if (d & apart) continue;
      const Floats a = load(x + d), b = load(x + d + apart);
      store(x + d, a + b), store(x + d + apart, a - b);
    }
  }
}

// Rotates x in place, writes its codes `stride` bytes apart, and returns their scale. That is NaN unless x is finite.
inline float quantise_head(float* x, Index dim, char* codes, Index stride) {
  rotate_head(x, dim);
  Floats peaks{}, unless_finite{};
  for (Index d = 0; d < dim; d += kLanes) {
    peaks = larger(magnitude(load(x + d)), peaks);
    unless_finite += load(x + d) * 0.0f;
  }
  const float scale = std::max(max_lanes(peaks), 0x1p-40f) / 127;
  for (Index d = 0; d < dim; d += kLanes) {
    const auto bytes = __builtin_convertvector((Words)(load(x + d) / scale + kRounder), LaneBytes);
    if (stride == 1) store(codes + d, bytes);
    for (int lane = 0; stride != 1 && lane < kLanes; ++lane) codes[(d + lane) * stride] = bytes[lane];
  }
  return scale + sum_lanes(unless_finite);
}
