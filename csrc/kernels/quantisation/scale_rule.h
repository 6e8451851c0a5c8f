// How blocks' peaks become their scales. npu_ops/backends/reference/quantise.py states both rules.
#pragma once

#include "kernels/common/vector.h"

namespace npu_ops {
namespace {

struct Scaling {
  F32 scale, factor, divisor;
  I32 fits;  // no quotient is NaN or can round past the largest code
};

NPU_OPS_INLINE F32 up_to_power_of_two(F32 size) {
  return (F32)(((U32)size + 0x7fffff) & 0x7f800000);
}

NPU_OPS_INLINE Scaling by_ascend_rule(const ScaleRule& rule, F32 peak, I32 finite) {
  F32 fitting = larger(peak, splat(rule.min_amax)) / rule.largest_code;
  if (rule.power_of_two) fitting = up_to_power_of_two(fitting);
  const F32 scale = fitting < rule.ceiling ? fitting : splat(rule.ceiling);
  return {scale, splat(1.0f), scale > 0.0f ? scale : splat(1.0f), finite & (scale == fitting)};
}

NPU_OPS_INLINE Scaling by_fastdeploy_rule(const ScaleRule& rule, F32 peak, I32 finite) {
  // Huge blocks are shrunk first, so that no product overflows.
  const I32 huge = peak > 0x1p100f;
  const F32 shrink = huge ? splat(0x1p-32f) : splat(1.0f),
            grow = huge ? splat(0x1p32f) : splat(1.0f);
  F32 divisor = larger(peak * shrink, splat(1e-10f)) * (rule.fine_grained ? 7.0f : 1.0f);
  F32 scale = divisor / 448.0f, factor = shrink * 448.0f;
  if (rule.power_of_two) {
    divisor = scale = up_to_power_of_two(larger(scale, splat(1e-10f)));
    factor = shrink;
  }
  const F32 nan = splat(__builtin_nanf(""));
  return {finite ? scale * grow : nan, finite ? factor : nan, divisor, finite};
}

void scale_blocks(const ScaleRule& shared_rule, const BlockArrays& shared_blocks, int64_t count) {
  const ScaleRule rule = shared_rule;  // copies that the stores cannot alias
  const BlockArrays blocks = shared_blocks;
  for (int64_t next = 0; next < count; next += kLanes) {
    const I32 marked = load<I32>(blocks.peaks + next) & (lane_numbers() < int32_t(count - next));
    const F32 peak = (F32)(marked & 0x7fffffff);
    const Scaling scaling = rule.fastdeploy ? by_fastdeploy_rule(rule, peak, marked >= 0)
                                            : by_ascend_rule(rule, peak, marked >= 0);
    // In this range nothing that matters underflows, in the scale or in
    // kernels/quantisation/encode.h.
    const I32 usual = scaling.fits & (scaling.divisor > 0x1p-60f) & (scaling.divisor < 0x1p110f);
    store(blocks.scales + next, scaling.scale);
    store(blocks.factors + next, scaling.factor);
    store(blocks.divisors + next, scaling.divisor);
    store(blocks.reciprocals + next, usual ? 1.0f / scaling.divisor : F32{});
  }
}

}  // namespace
}  // namespace npu_ops
