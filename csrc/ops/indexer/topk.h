#pragma once

#include "core/tensor.h"
#include "kernels/interface.h"

namespace npu_ops {

struct TopkCall {
  Tensor scores;   // [rows, n]
  Tensor lengths;  // [rows], optional
  int64_t k;
  bool sorted;
  int32_t* indices;  // [rows, k], contiguous
};

// Shapes and dtypes are the caller's to check; a bad length throws OutOfRange.
void topk(const Kernels& kernels, const TopkCall& call, int threads);

}  // namespace npu_ops
