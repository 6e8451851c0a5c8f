// Codes times their blocks' scales, one row at a time.
#pragma once

#include "kernels/minifloat.h"

namespace npu_ops {
namespace {

template <class Code, DType Out>
void decode_as(const CodeRow row, char* out) {
  constexpr int kItemBytes = Out == DType::kFloat32 ? 4 : 2;
  for (int64_t start = 0, block = 0; start < row.columns; start += row.block_columns, ++block) {
    const int64_t end = lesser(start + row.block_columns, row.columns);
    const F32 scale = splat(row.scales[block]);
    const auto step = [&](const char* codes, int64_t first, int64_t live) NPU_OPS_INLINE_LAMBDA {
      const F32 values[] = {Code::value(load_bytes(codes)) * scale,
                            Code::value(load_bytes(codes + kLanes)) * scale};
      if constexpr (Out == DType::kFloat32) {
        const int64_t in_first = lesser(live, kLanes);
        const F32 a = values[0], b = values[1];
        std::memcpy(out + first * kItemBytes, &a, in_first * kItemBytes);
        std::memcpy(out + (first + in_first) * kItemBytes, &b, (live - in_first) * kItemBytes);
      } else {
        constexpr auto narrow = Out == DType::kFloat16 ? to_float16 : to_bfloat16;
        const U16 halves = low_halves(narrow(values[0]), narrow(values[1]));
        std::memcpy(out + first * kItemBytes, &halves, live * kItemBytes);
      }
    };
    int64_t next = start;
    for (; next + 2 * kLanes <= end; next += 2 * kLanes) step(row.codes + next, next, 2 * kLanes);
    if (next < end) {
      char padded[2 * kLanes] = {};
      std::memcpy(padded, row.codes + next, end - next);
      step(padded, next, end - next);
    }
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
