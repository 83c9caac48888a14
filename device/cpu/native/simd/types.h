// Vectors of kLanes 32-bit numbers, and of narrower ones in the same register. The compiler gives them their operators;
// an instruction set's header adds the rest.
constexpr int kVectorBytes = 4 * kLanes;
using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = std::int32_t __attribute__((vector_size(kVectorBytes)));
using Words = std::uint32_t __attribute__((vector_size(kVectorBytes)));
using Shorts = std::uint16_t __attribute__((vector_size(kVectorBytes)));
using Bytes = std::uint8_t __attribute__((vector_size(kVectorBytes)));
using Halves = std::uint16_t __attribute__((vector_size(kVectorBytes / 2)));  // one for each lane
using LaneBytes = std::uint8_t __attribute__((vector_size(kLanes)));

template <class Vector = Floats>
RINGMILL_INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
RINGMILL_INLINE void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}
