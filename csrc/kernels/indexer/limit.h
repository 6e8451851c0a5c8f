// The speed limit that benchmarks compare with: a Dot's multiply instruction and nothing else.
#pragma once

#include "kernels/common/vector.h"

namespace npu_ops {
namespace {

template <class Dot>
int64_t run_at_limit(int64_t rounds) {
  // Enough independent chains to hide the latency; volatile so that none is merged or dropped.
  constexpr int kChains = kRegisters * 3 / 4;
  volatile uint32_t opaque = 0;
  const U32 a = splat(opaque), b = splat(opaque);
  typename Dot::Sum sums[kChains];
  NPU_OPS_UNROLL
  for (int i = 0; i < kChains; ++i) sums[i] = (typename Dot::Sum)splat(opaque);
  for (int64_t round = 0; round < rounds; ++round) {
    NPU_OPS_UNROLL
    for (int i = 0; i < kChains; ++i) sums[i] = Dot::multiply(sums[i], a, b);
  }
  NPU_OPS_UNROLL
  for (int i = 0; i < kChains; ++i) {
    const U32 bits = (U32)sums[i];
    for (int lane = 0; lane < kLanes; ++lane) opaque = bits[lane];
  }
  return rounds * kChains * kLanes * Dot::kProducts;
}

}  // namespace
}  // namespace npu_ops
