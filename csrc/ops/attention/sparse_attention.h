// Attention over selected positions. Shapes and dtypes are the caller's to check; a bad length,
// page or position throws OutOfRange before any write.
#pragma once

#include "kernels/interface.h"
#include "ops/batch.h"

namespace npu_ops {

// The tensors are [outer, inner, heads, ...]. The rope and the scales are optional.
struct KeySource {
  BatchLayout layout;
  Tensor key, key_rope, value, key_scale, value_scale;
  Tensor indices;  // a row for each KV head; if absent, a query takes every key that it sees
};

// The query's rope, the sinks, lse and max_logits are optional.
struct SparseCall {
  KeySource source;
  Tensor query, query_rope;
  Tensor sinks;  // [query heads]
  float scale;
  Tensor out;  // with contiguous rows
  Tensor lse;
  Tensor max_logits = {};
  bool fast_rounding = false;  // int8 rows may take queries and weights of 8 bits
  // If its key is given, more rows for the same softmax, with the first's dtypes and widths.
  KeySource second = {};
  bool rope_in_values = false;  // each value is its whole key, the rope part included
};

void sparse_attention(const Kernels& kernels, const SparseCall& call, int threads);

}  // namespace npu_ops
