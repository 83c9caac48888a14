// Products of bytes, for instruction sets that only multiply wider numbers.
using SignedShorts = std::int16_t __attribute__((vector_size(kVectorBytes)));

RINGMILL_INLINE Shorts pair_products(Bytes w, Bytes x) {
  const Shorts even = (Shorts)((SignedShorts)((Shorts)x << 8) >> 8), odd = (Shorts)((SignedShorts)x >> 8);
  return ((Shorts)w & 0xff) * even + ((Shorts)w >> 8) * odd;
}

RINGMILL_INLINE Words pair_sums(Shorts values, Shorts factors = Shorts{} + 1) {
  const Words low = (Words)((Ints)((Words)values << 16) >> 16), high = (Words)((Ints)values >> 16);
  return low * (Words)((Ints)((Words)factors << 16) >> 16) + high * (Words)((Ints)factors >> 16);
}
