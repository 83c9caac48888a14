// Weight formats. Weights are read in panels of kPanel columns, one step of K at a time. A format says how many bytes
// a column takes in a step, how many multiplies (parts) a step holds, and how to turn one part into a vector.
constexpr int kPanel = 32;

// Activations stay fp32.
struct FloatInput {
  static constexpr int kInputsPerWord = 1;
  static RINGMILL_INLINE Floats accumulate(Floats x, Floats w, Floats sum) { return mul_add(x, w, sum); }
  static void prepare(const float* x, Index count, float* words) { std::memcpy(words, x, count * sizeof(float)); }
};

struct F32 : FloatInput {
  static constexpr int kBytes = 4, kParts = 1;
  static RINGMILL_INLINE Floats decode(const char* w, int) { return load(w); }
};

struct F16 : FloatInput {
  static constexpr int kBytes = 2, kParts = 1;
  static RINGMILL_INLINE Floats decode(const char* w, int) { return from_halves(load<Halves>(w)); }
};

struct Bf16 : FloatInput {
  static constexpr int kBytes = 2, kParts = 1;
  static RINGMILL_INLINE Floats decode(const char* w, int) {
    return (Floats)(__builtin_convertvector(load<Halves>(w), Words) << 16);
  }
};

#ifdef RINGMILL_BF16_DOT
// The instruction multiplies bf16 by bf16, so activations are rounded to bf16. Sums stay fp32.
struct Bf16Pair {
  static constexpr int kBytes = 4, kParts = 1, kInputsPerWord = 2;
  static RINGMILL_INLINE Floats decode(const char* w, int) { return load(w); }
  static RINGMILL_INLINE Floats accumulate(Floats x, Floats w, Floats sum) { return dot_add(x, w, sum); }
  static void prepare(const float* x, Index count, float* words) {
    for (Index k = 0; k < count; ++k) reinterpret_cast<std::uint16_t*>(words)[k] = to_bf16(x[k]);
  }
};
#else
// A bf16 is the top half of an fp32, so one shift or one mask decodes a whole vector.
struct Bf16Pair : FloatInput {
  static constexpr int kBytes = 4, kParts = 2;
  static RINGMILL_INLINE Floats decode(const char* w, int part) {
    const Words pair = load<Words>(w);
    return (Floats)(part == 0 ? pair << 16 : pair & 0xffff0000);
  }
};
#endif

inline float read_number(Type type, const char* from) {
  if (type == Type::kF32) return load<float>(from);
  return type == Type::kF16 ? from_half(load<std::uint16_t>(from)) : from_bf16(load<std::uint16_t>(from));
}
