// The KV cache's int8 and TQ codecs. Shapes and dtypes are the caller's to check.
#pragma once

#include "core/tensor.h"
#include "kernels/interface.h"

namespace npu_ops {

// From `values` [tokens, heads, width] to contiguous `rows`. Throws OutOfRange, with `rows` partly
// written, if a value is not finite or is too large for the codec.
void encode_rows(const Kernels& kernels, const Tensor& values, FormatId codec, char* rows,
                 int threads);

// From contiguous `rows` to contiguous `values` [tokens, heads, width].
void decode_rows(const Kernels& kernels, const char* rows, FormatId codec, const Tensor& values,
                 int threads);

}  // namespace npu_ops
