// int8 on AVX-512 VNNI, whose instruction takes one unsigned operand: keys get 128 added, and
// 128 * sum(query) comes off each head's start.
#pragma once

#include "isa/x86_64/avx512.h"
#include "kernels/indexer/dot.h"

namespace npu_ops {
namespace {

constexpr uint32_t kPlus128 = 0x80808080u;

struct VnniDot : PlainDot<U32> {
  static constexpr int kKeyVectors = 4;
  static constexpr int kProducts = 4;
  static constexpr bool kQueryExcess = true;

  template <int Head>
  static NPU_OPS_INLINE void step(U32* sums, const U32* keys, const uint32_t* query) {
    NPU_OPS_UNROLL
    for (int v = 0; v < kKeyVectors; ++v) sums[v] = multiply(sums[v], keys[v], splat(query[Head]));
  }
  static NPU_OPS_INLINE U32 query_excess(U32 sum, const U32* words) {
    return multiply(sum, splat(kPlus128), words[0]);
  }
  static NPU_OPS_INLINE U32 multiply(U32 sum, U32 unsigned_bytes, U32 signed_bytes) {
    return (U32)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)unsigned_bytes, (__m512i)signed_bytes);
  }
};

struct VnniFormat : StoredFormat<VnniDot, 1> {
  template <bool IsQuery>
  static NPU_OPS_INLINE void expand(U32 stored, U32* words) {
    words[0] = IsQuery ? stored : stored ^ kPlus128;
  }
};

}  // namespace
}  // namespace npu_ops
