// Where a paged cache holds each position.
#pragma once

#include "ops/batch.h"

namespace npu_ops {

// `indices` and `slots` are [outer, inner, heads, k].
void positions_to_slots(const Placement& queries, const Tensor& indices, const Tensor& block_table,
                        int64_t page_size, const Tensor& slots, int threads);

}  // namespace npu_ops
