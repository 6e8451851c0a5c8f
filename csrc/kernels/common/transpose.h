// Transposes a matrix of 32-bit words.
#pragma once

#include "kernels/common/vector.h"

namespace npu_ops {
namespace {

inline void transpose(const float* source, int64_t rows, int64_t columns, int64_t stride,
                      float* out, int64_t out_stride) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    const char* starts[kLanes];
    for (int lane = 0; lane < kLanes; ++lane)
      starts[lane] = reinterpret_cast<const char*>(source + (row + lane) * stride);
    for (int64_t column = 0; column < columns; column += 4) {
      U32 four[4];
      load_columns(starts, 4 * column, four);
      NPU_OPS_UNROLL
      for (int i = 0; i < 4; ++i) store(out + (column + i) * out_stride + row, four[i]);
    }
  }
}

}  // namespace
}  // namespace npu_ops
