// DeepSeek-V4's attention, as sparse attention over two sources whose rows are keys and values.
#pragma once

#include "ops/attention/sparse_attention.h"
#include "ops/kv_cache/stored_rows.h"

namespace npu_ops {

struct CompressedCall {
  struct Source {
    BatchLayout layout;
    StoredRows rows;
    Tensor indices;

    KeySource as_keys() const {
      return {layout, rows.values, rows.rope, rows.values, rows.scales, rows.scales, indices};
    }
  };

  Source window, compressed;  // the second is optional
  Tensor query, sinks;
  float scale;
  Tensor out, lse;
};

inline void compressed_attention(const Kernels& kernels, const CompressedCall& call, int threads) {
  SparseCall sparse{
      call.window.as_keys(), call.query, {}, call.sinks, call.scale, call.out, call.lse};
  sparse.second = call.compressed.as_keys();
  if (const StoredRows& rows = call.window.rows; rows.rope.given()) {
    sparse.rope_in_values = true;
    sparse.query.shape[3] = rows.value_width();
    sparse.query_rope = call.query;
    sparse.query_rope.shape[3] = rows.rope.shape[3];
    if (call.query.data) sparse.query_rope.data += rows.value_width() * call.query.stride[3];
  }
  sparse_attention(kernels, sparse, threads);
}

}  // namespace npu_ops
