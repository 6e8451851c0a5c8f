// A cache of floats, or the parts of a quantised one.
#pragma once

#include "core/tensor.h"

namespace npu_ops {

// Each is [outer, inner, heads, ...]. Only quantised values have scales, and they may have a rope
// part, which holds the row's last channels as floats. uint8 values are MXFP4.
struct StoredRows {
  Tensor values, scales, rope;

  int64_t value_width() const { return values.shape[3] * (values.dtype == DType::kUInt8 ? 2 : 1); }
  int64_t width() const { return value_width() + rope.shape[3]; }
};

}  // namespace npu_ops
