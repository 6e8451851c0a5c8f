// One step of a running softmax.
#pragma once

#include "kernels/common/shuffle.h"

namespace npu_ops {
namespace {

// 2^x for x <= 0, within 2e-7; exactly 1 at 0. It keeps NaN, and gives 0 well before subnormals,
// which are slow.
NPU_OPS_INLINE F32 power_of_two(F32 x) {
  const F32 shifted = x + 0x1.8p23f, fraction = x - (shifted - 0x1.8p23f);
  F32 series = splat(1.3264727e-3f);
  series = add_product(splat(9.6715126e-3f), series, fraction);
  series = add_product(splat(5.5507337e-2f), series, fraction);
  series = add_product(splat(2.4022242e-1f), series, fraction);
  series = add_product(splat(6.9314698e-1f), series, fraction);
  series = add_product(splat(1.0f), series, fraction);
  return x < -100.0f ? F32{} : series * (F32)(((U32)shifted << 23) + (127u << 23));
}

// Turns `count` vectors of logits, `stride` floats apart, into weights, for the panel's entries
// from `entry` on. Each vector holds KeysPerVector keys. Returns the factor for the earlier sums.
template <int KeysPerVector>
NPU_OPS_INLINE F32 weigh(const Panel& panel, int64_t entry, TileSpan span, float* logits,
                         int64_t count, int64_t stride) {
  constexpr int kRows = kLanes / KeysPerVector;
  float scale = panel.scale;
  if (span.masked) {
    const I32 ends = load<I32>(panel.ends + entry) - span.first;
    const I32 seen = (ends < span.count ? ends : splat(span.count)) - lane_numbers() / kRows;
    for (int32_t i = 0; i < count; ++i) {
      const F32 hidden = splat(-__builtin_inff());
      store(logits + i * stride,
            i * KeysPerVector < seen ? load<F32>(logits + i * stride) * scale : hidden);
    }
    scale = 1;
  }
  const auto logit = [&](int64_t i)
                         NPU_OPS_INLINE_LAMBDA { return load<F32>(logits + i * stride) * scale; };
  const F32 earlier_peak = load<F32>(panel.peaks + entry);
  F32 peak = earlier_peak, total{};
  // Several chains, or each maximum would wait for the one before.
  F32 peaks[4] = {peak, peak, peak, peak};
  int64_t next = 0;
  for (; next + 4 <= count; next += 4) {
    NPU_OPS_UNROLL
    for (int i = 0; i < 4; ++i) peaks[i] = larger(logit(next + i), peaks[i]);
  }
  for (; next < count; ++next) peak = larger(logit(next), peak);
  peak = larger(larger(larger(peaks[0], peaks[1]), larger(peaks[2], peaks[3])), peak);
  peak = spread_largest<kRows>(peak);
  for (int64_t i = 0; i < count; ++i) {
    const F32 weights = power_of_two(logit(i) - peak);
    store(logits + i * stride, weights);
    total += weights;
  }
  const F32 decay = power_of_two(earlier_peak - peak);
  store(panel.peaks + entry, peak);
  store(panel.totals + entry, add_product(total, load<F32>(panel.totals + entry), decay));
  return decay;
}

}  // namespace
}  // namespace npu_ops
