// The formats that files bring. Those with the same codes share their inner loops, so they belong in one unit.
#include "kernels/weights.h"
#include "kernels/integer_panel.h"
#include "formats/grouped_inputs.h"
#include "formats/grouped_scales.h"
#include "formats/grouped.h"
#include "formats/codebook.h"
#include "formats/column_scales.h"

template <class Codes, class Scales>
constexpr Entry grouped(const char* name) {
  return weight_format<GroupedWeights<Codes, Scales>, PackGrouped<Codes, Scales>>(name);
}

template <class Codes, class Scales>
constexpr Entry with_column_scales(const char* name) {
  return weight_format<ScaledColumns<GroupedWeights<Codes, Scales>>, PackScaledColumns<PackGrouped<Codes, Scales>>>(
      name);
}

constexpr Entry kEntries[] = {
    grouped<PlainCodes<4>, HalfScale<false>>("Q4_0"),
    grouped<PlainCodes<4>, HalfScale<true>>("Q4_1"),
    grouped<PlainCodes<5>, HalfScale<false>>("Q5_0"),
    grouped<PlainCodes<5>, HalfScale<true>>("Q5_1"),
    grouped<PlainCodes<8>, HalfScale<false>>("Q8_0"),
    grouped<PlainCodes<2, 16>, SubScalesAndMins<16, 4>>("Q2_K"),
    grouped<PlainCodes<3, 16>, SubScales<16>>("Q3_K"),
    grouped<PlainCodes<4>, SubScalesAndMins<8, 6>>("Q4_K"),
    grouped<PlainCodes<5>, SubScalesAndMins<8, 6>>("Q5_K"),
    grouped<PlainCodes<6, 16>, SubScales<16>>("Q6_K"),
    grouped<TableCodes<NonLinearLevels>, HalfScale<false>>("IQ4_NL"),
    grouped<TableCodes<NonLinearLevels>, SubScales<8>>("IQ4_XS"),
    grouped<TableCodes<Fp4Levels>, PowerOfTwo>("MXFP4"),
    grouped<PlainCodes<4>, ZeroPoint<1>>("int4_32"),
    grouped<PlainCodes<4>, ZeroPoint<4>>("int4_128"),
    grouped<PlainCodes<8>, ZeroPoint<1>>("int8_32"),
    grouped<PlainCodes<8>, ZeroPoint<4>>("int8_128"),
    with_column_scales<TableCodes<Fp4Levels, 16>, ByteFloats>("NVFP4"),
    grouped<PlainCodes<2, 16>, HalfScale<false, 16>>("TQ2_0"),
    grouped<CodebookCodes<13, 8, false, 32, false>, HalfScale<false, 8>>("TQ1_0"),
    grouped<CodebookCodes<12, 8, false, 32, false>, OddScales<8, 8>>("IQ1_S"),
    grouped<CodebookCodes<12, 8, false, 16, false>, OddScales<16, 8>>("IQ1_M"),
    grouped<CodebookCodes<8, 8, true, 32, true>, OddScales<8, 8>>("IQ2_XXS"),
    grouped<CodebookCodes<9, 8, true, 16, true>, OddScales<16, 8>>("IQ2_XS"),
    grouped<CodebookCodes<10, 8, true, 16, true>, OddScales<16, 8>>("IQ2_S"),
    grouped<CodebookCodes<8, 4, true, 32, true>, OddScales<8, 4>>("IQ3_XXS"),
    grouped<CodebookCodes<9, 4, true, 32, false>, OddScales<8, 1>>("IQ3_S"),
};
