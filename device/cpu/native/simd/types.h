// Vectors of kLanes numbers. The compiler gives them their operators; an instruction set's header adds the rest.
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));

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
