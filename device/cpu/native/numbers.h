// Scalar conversions between fp32 and the 16-bit float types, in plain C++.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace ringmill {

constexpr float kLargestHalf = 65504.0f;

inline float from_bf16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

inline std::uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if (value != value) return bits >> 16 | 0x40;
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to nearest, ties to even
}

inline float from_half(std::uint16_t bits) {
  const std::uint32_t magnitude = (bits & 0x7fffu) << 13;
  const float value = magnitude >= 0x0f800000 ? std::bit_cast<float>(magnitude | 0x7f800000)
                                              : std::bit_cast<float>(magnitude) * 0x1p112f;
  return bits & 0x8000 ? -value : value;
}

// The value must be NaN, or no larger in magnitude than kLargestHalf.
inline std::uint16_t to_half(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
  if (value != value) return sign | 0x7e00;
  // Between 0.5 and 1 a float's last bit is worth 2^-24, as a subnormal half's is, so the addition does the rounding.
  if (magnitude < 0x38800000) return sign | (std::bit_cast<std::uint32_t>(std::fabs(value) + 0.5f) & 0x7ff);
  return sign | (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

}  // namespace ringmill
