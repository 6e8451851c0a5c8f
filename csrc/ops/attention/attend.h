// Attention over one sequence of a paged, encoded cache.
#pragma once

#include "core/tensor.h"
#include "kernels/interface.h"

namespace npu_ops {

struct AttendCall {
  Tensor query;         // [queries, query heads, width]: those of the last tokens
  Tensor keys, values;  // [pages, page size, KV heads, a contiguous row]
  FormatId key_format, value_format;
  Tensor block_table;  // [entries]
  Tensor length;       // [1]
  float scale;
  bool causal;
  Tensor out;  // like query, with contiguous rows
};

// Shapes and dtypes are the caller's to check. A bad length or page throws OutOfRange.
void attend(const Kernels& kernels, const AttendCall& call, int threads);

}  // namespace npu_ops
