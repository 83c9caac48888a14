// The list of weight formats. To add one, include its header and add its entry here. Python finds it by name.
#include "formats/hadamard.h"
#include "formats/quantise.h"

template <class Weights, class Packer>
constexpr WeightFormat weight_format(const char* name) {
  return {name, make_kernel<Matmul<Weights>>, make_kernel<Embedding<Weights>>, make_kernel<Packer>};
}

// An entry's position is the number in View::type. The first five are the named values of Type, in its order.
constexpr WeightFormat kFormats[] = {
    weight_format<FloatWeights<F32>, PackFloats>("float32"),
    weight_format<FloatWeights<F16>, PackFloats>("float16"),
    weight_format<FloatWeights<Bf16>, PackFloats>("bfloat16"),
    {"int32", nullptr, nullptr, nullptr},
    weight_format<FloatWeights<Bf16Pair>, PackBf16>("bfloat16_pairs"),
    weight_format<IntegerWeights<Hadamard<4>>, Quantise<4>>("q4"),
    weight_format<IntegerWeights<Hadamard<5>>, Quantise<5>>("q5"),
    weight_format<IntegerWeights<Hadamard<6>>, Quantise<6>>("q6"),
    weight_format<IntegerWeights<Hadamard<8>>, Quantise<8>>("q8"),
};

inline const WeightFormat& format_of(const Call& call, const char* tensor) {
  const auto number = static_cast<std::size_t>(call.tensor(tensor).type);
  if (number < std::size(kFormats) && kFormats[number].matmul) return kFormats[number];
  throw std::invalid_argument(call.kind + " cannot use weights of this type");
}
