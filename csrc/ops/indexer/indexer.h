#pragma once

#include "kernels/interface.h"
#include "ops/batch.h"

namespace npu_ops {

struct IndexerCall {
  BatchLayout layout;
  Tensor query;                 // [outer, inner, heads, width]
  Tensor weights, query_scale;  // [outer, inner, heads]; the scale is optional
  Tensor key;                   // [outer, inner, 1, width]
  Tensor key_scale;             // [outer, inner, 1], optional
  bool ascend_rounding;
  FormatId format;  // of the query and the key; MXFP4's scales have a last axis of groups
};

// Shapes and dtypes are the caller's to check; bad values throw OutOfRange before any write.
// Outputs are contiguous, with one row for each slot of the query tensor.

// `indices` is [rows, top_k]; so is `scores`, which may be null.
void indexer_select(const Kernels& kernels, const IndexerCall& call, int64_t top_k, bool sorted,
                    int32_t* indices, float* scores, int threads);

// `scores` is [rows, capacity], where no request is longer than the capacity.
void indexer_scores(const Kernels& kernels, const IndexerCall& call, int64_t capacity,
                    float* scores, int threads);

}  // namespace npu_ops
