// The list of weight formats. To add one, include its header and add its entry here. Python finds it by name.
#include "formats/rotated_inputs.h"
#include "formats/hadamard.h"
#include "formats/quantise.h"
#include "formats/grouped_inputs.h"
#include "formats/grouped_scales.h"
#include "formats/grouped.h"

template <class Weights, class Packer>
constexpr WeightFormat weight_format(const char* name) {
  return {name,
          Weights::kChunk,
          Weights::kRowBytes,
          Weights::prepare,
          Weights::multiply,
          Weights::read_column,
          make_kernel<Packer>};
}

template <class Codes, class Scales>
constexpr WeightFormat grouped(const char* name) {
  return weight_format<GroupedWeights<Codes, Scales>, PackGrouped<Codes, Scales>>(name);
}

// An entry's position is the number in View::type. The first six are the named values of Type, in its order.
constexpr WeightFormat kFormats[] = {
    weight_format<FloatWeights<F32>, PackFloats>("float32"),
    weight_format<FloatWeights<F16>, PackFloats>("float16"),
    weight_format<FloatWeights<Bf16>, PackFloats>("bfloat16"),
    {"int32", 0, 0, nullptr, nullptr, nullptr, nullptr},
    weight_format<FloatWeights<Bf16Pair>, PackBf16>("bfloat16_pairs"),
    {"int8", 0, 0, nullptr, nullptr, nullptr, nullptr},
    weight_format<HadamardWeights<4>, Quantise<4>>("q4"),
    weight_format<HadamardWeights<5>, Quantise<5>>("q5"),
    weight_format<HadamardWeights<6>, Quantise<6>>("q6"),
    weight_format<HadamardWeights<8>, Quantise<8>>("q8"),
    grouped<PlainCodes<4>, HalfScale<false>>("Q4_0"),
    grouped<PlainCodes<4>, HalfScale<true>>("Q4_1"),
    grouped<PlainCodes<5>, HalfScale<false>>("Q5_0"),
    grouped<PlainCodes<5>, HalfScale<true>>("Q5_1"),
    grouped<PlainCodes<8>, HalfScale<false>>("Q8_0"),
    grouped<PlainCodes<2, 16>, SubScalesAndMins<16, 4>>("Q2_K"),
    grouped<PlainCodes<3, 16>, SubScales<16>>("Q3_K"),
    grouped<PlainCodes<4>, SubScalesAndMins<8, 8>>("Q4_K"),
    grouped<PlainCodes<5>, SubScalesAndMins<8, 8>>("Q5_K"),
    grouped<PlainCodes<6, 16>, SubScales<16>>("Q6_K"),
    grouped<TableCodes<NonLinearLevels>, HalfScale<false>>("IQ4_NL"),
    grouped<TableCodes<NonLinearLevels>, SubScales<8>>("IQ4_XS"),
    grouped<TableCodes<Fp4Levels>, PowerOfTwo>("MXFP4"),
    grouped<PlainCodes<4>, ZeroPoint<1>>("int4_32"),
    grouped<PlainCodes<4>, ZeroPoint<4>>("int4_128"),
    grouped<PlainCodes<8>, ZeroPoint<1>>("int8_32"),
    grouped<PlainCodes<8>, ZeroPoint<4>>("int8_128"),
};

constexpr auto kTypeNames = []<std::size_t... kNumber>(std::index_sequence<kNumber...>) {
  return std::array{kFormats[kNumber].name...};
}(std::make_index_sequence<std::size(kFormats)>());

const WeightFormat& format_of(const View& w) {
  const auto number = static_cast<std::size_t>(w.type);
  if (number < std::size(kFormats) && kFormats[number].multiply) return kFormats[number];
  throw std::invalid_argument("a matrix of weights cannot have this type");
}
