// Codes times their blocks' scales, one row at a time.
#pragma once

#include "formats/minifloat.h"
#include "kernels/quantisation/steps.h"

namespace npu_ops {
namespace {

template <class Code, DType Out>
void decode_as(const CodeRow row, char* out) {
  constexpr int kItemBytes = item_bytes(Out);
  for (int64_t start = 0, block = 0; start < row.columns; start += row.block_columns, ++block) {
    char* const values_out = out + start * kItemBytes;
    const F32 scale = splat(row.scales[block]);
    const auto step = [&](const char* codes, int64_t first, int64_t live) NPU_OPS_INLINE_LAMBDA {
      const F32 values[] = {Code::value(load_bytes(codes)) * scale,
                            Code::value(load_bytes(codes + kLanes)) * scale};
      if constexpr (Out == DType::kFloat32) {
        const int64_t in_first = lesser(live, kLanes);
        const F32 a = values[0], b = values[1];
        std::memcpy(values_out + first * kItemBytes, &a, in_first * kItemBytes);
        std::memcpy(values_out + (first + in_first) * kItemBytes, &b,
                    (live - in_first) * kItemBytes);
      } else {
        constexpr auto narrow = Out == DType::kFloat16 ? to_float16 : to_bfloat16;
        const U16 halves = low_halves(narrow(values[0]), narrow(values[1]));
        std::memcpy(values_out + first * kItemBytes, &halves, live * kItemBytes);
      }
    };
    for_each_step_of<1>(row.codes + start, lesser(row.block_columns, row.columns - start), step);
  }
}

void decode_row(const CodeRow& row, DType dtype, char* out) {
  with_code(row.dtype, [&](auto code) {
    using Code = decltype(code);
    if (dtype == DType::kFloat16) return decode_as<Code, DType::kFloat16>(row, out);
    if (dtype == DType::kBFloat16) return decode_as<Code, DType::kBFloat16>(row, out);
    return decode_as<Code, DType::kFloat32>(row, out);
  });
}

}  // namespace
}  // namespace npu_ops
