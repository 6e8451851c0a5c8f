// DeepSeek-V4's compressor. Shapes and dtypes are the caller's to check; a bad length or page
// throws OutOfRange before any write.
#pragma once

#include "kernels/interface.h"
#include "ops/batch.h"
#include "ops/kv_cache/stored_rows.h"

namespace npu_ops {

struct CompressCall {
  Placement queries;
  Tensor key_lens, state_table, block_table;
  Tensor values, logits;  // [outer, inner, series * width]
  Tensor position_bias;   // [ratio, series * width]
  Tensor norm_weight, inv_freq;
  Tensor state;  // fp32 [pages, page size, 2 * series * width]
  StoredRows cache;
  float eps;
  bool hadamard, power_of_two;

  int64_t ratio() const { return position_bias.shape[0]; }
  int64_t width() const { return norm_weight.shape[0]; }
  int64_t channels() const { return position_bias.shape[1]; }
  // The groups of tokens that an entry pools: its own, and if 2 also the one before.
  int64_t series() const { return channels() / width(); }
};

// A request's new tokens, at the positions [start, end). The first is at [outer, inner].
struct NewTokens {
  int64_t request, start, end, outer, inner;

  const char* row(const Tensor& projection, int64_t position) const {
    return projection.at(outer, inner + position - start);
  }
};

void compress(const Kernels& kernels, const CompressCall& call, int threads);

}  // namespace npu_ops
