// From the indexer's projections to its inputs, and its key's place in the cache.
#pragma once

#include "kernels/interface.h"

namespace npu_ops {

struct PrologCall {
  Tensor query;                       // [tokens, heads, width]
  Tensor key;                         // [tokens, width]
  Tensor weights;                     // [tokens, heads]
  Tensor cos, sin;                    // [tokens, pairs]
  Tensor norm_weight, norm_bias;      // [width]
  Tensor key_cache, key_scale_cache;  // [pages, page size, 1, width or 1]; no scales for floats
  Tensor slots;                       // [tokens]
  float eps;
  bool interleaved, rope_last, hadamard, power_of_two;
  Tensor query_out, query_scale, weights_out;  // contiguous
};

// Shapes and dtypes are the caller's to check. A bad slot throws OutOfRange before any write.
void indexer_prolog(const Kernels& kernels, const PrologCall& call, int threads);

}  // namespace npu_ops
