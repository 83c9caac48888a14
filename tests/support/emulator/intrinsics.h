// Intrinsics that the kernels use and Debian's SIMDe lacks. native/prelude.h includes this after SIMDe.
//
// To add one, write it from Intel's pseudocode, and give it its real name at the end of this file.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

namespace emulated {

// A register as an array of its lanes. std::bit_cast turns one back.
template <class Lane, class Register>
auto lanes(Register value) {
  return std::bit_cast<std::array<Lane, sizeof(Register) / sizeof(Lane)>>(value);
}

inline __m512 maskz_cvtph_ps(std::uint16_t mask, __m256i halves) {
  const __m256 low = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 0));
  const __m256 high = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
  return _mm512_maskz_mov_ps(mask, std::bit_cast<__m512>(std::array{lanes<float>(low), lanes<float>(high)}));
}

template <int kRounding>
__m256i maskz_cvtps_ph(std::uint16_t mask, __m512 values) {
  const auto in = lanes<float>(_mm512_maskz_mov_ps(mask, values));
  const __m256 low = _mm256_loadu_ps(&in[0]), high = _mm256_loadu_ps(&in[8]);
  return _mm256_setr_m128i(_mm256_cvtps_ph(low, kRounding), _mm256_cvtps_ph(high, kRounding));
}

inline __m512i maskz_cvtepi8_epi32(std::uint16_t mask, __m128i bytes) {
  const auto in = lanes<std::int8_t>(bytes);
  std::array<std::int32_t, 16> out;
  for (int i = 0; i < 16; ++i) out[i] = mask >> i & 1 ? in[i] : 0;
  return std::bit_cast<__m512i>(out);
}

inline __m512i maskz_cvtepu16_epi32(std::uint16_t mask, __m256i halves) {
  std::array<std::uint32_t, 16> out{};
  for (int i = 0; i < 16; ++i) out[i] = mask >> i & 1 ? lanes<std::uint16_t>(halves)[i] : 0;
  return std::bit_cast<__m512i>(out);
}

// Even and odd bytes are widened apart, so that no sum saturates.
inline __m256i dpbusd_avx_epi32(__m256i sums, __m256i unsigned_bytes, __m256i signed_bytes) {
  const __m256i even = _mm256_madd_epi16(_mm256_and_si256(unsigned_bytes, _mm256_set1_epi16(0xff)),
                                         _mm256_srai_epi16(_mm256_slli_epi16(signed_bytes, 8), 8));
  const __m256i odd = _mm256_madd_epi16(_mm256_srli_epi16(unsigned_bytes, 8), _mm256_srai_epi16(signed_bytes, 8));
  return _mm256_add_epi32(sums, _mm256_add_epi32(even, odd));
}

}  // namespace emulated

#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 emulated::dpbusd_avx_epi32
#undef _mm512_maskz_cvtepu16_epi32
#define _mm512_maskz_cvtepu16_epi32 emulated::maskz_cvtepu16_epi32
#undef _mm512_maskz_cvtepi8_epi32
#define _mm512_maskz_cvtepi8_epi32 emulated::maskz_cvtepi8_epi32
#undef _mm512_maskz_cvtph_ps
#define _mm512_maskz_cvtph_ps emulated::maskz_cvtph_ps
#undef _mm512_maskz_cvtps_ph
#define _mm512_maskz_cvtps_ph(mask, values, rounding) emulated::maskz_cvtps_ph<rounding>(mask, values)
#undef _mm512_madd_epi16  // SIMDe has it, but its alias takes the masked form's arguments
#define _mm512_madd_epi16 simde_mm512_madd_epi16
