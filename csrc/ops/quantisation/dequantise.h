#pragma once

#include "kernels/interface.h"

namespace npu_ops {

struct DequantiseCall {
  Tensor codes;                       // [A, B, rows, columns], not empty
  Tensor scales;                      // [A, B, block rows, block columns]
  Tensor out;                         // like the codes, and contiguous
  int64_t block_rows, block_columns;  // from 1 to the matrix's size
};

// Shapes and dtypes are the caller's to check.
void dequantise(const Kernels& kernels, const DequantiseCall& call, int threads);

}  // namespace npu_ops
