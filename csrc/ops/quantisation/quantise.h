#pragma once

#include "kernels/interface.h"

namespace npu_ops {

struct QuantiseCall {
  Tensor x, codes;  // [A, B, rows, columns], not empty
  Tensor scales;    // fp32 [A, B, block rows or more, block columns]; the spare rows get zeros
  int64_t block_rows, block_columns;  // from 1 to the matrix's size
  bool per_tensor;                    // then all blocks share scales[0, 0, 0, 0]
  ScaleRule rule;
  Tensor live_rows;   // [B], optional, for blocks of one row; the others get zeros
  Tensor smooth;      // [groups, columns], optional
  Tensor group_ends;  // [groups], optional: where each group's rows end, over all matrices
};

// Shapes and dtypes are the caller's to check; bad group ends throw OutOfRange before any write.
void quantise(const Kernels& kernels, const QuantiseCall& call, int threads);

}  // namespace npu_ops
