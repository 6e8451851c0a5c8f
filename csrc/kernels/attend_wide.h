// Attention for many queries, as two matrix products. Queries lie across the lanes and the staged
// keys and values are broadcast, so there is no horizontal step.
#pragma once

#include "kernels/softmax.h"

namespace npu_ops {
namespace {

constexpr int kWidestPanelVectors = kRegisters < 32 ? 3 : 4;

// A matrix whose items are broadcast.
struct Scalars {
  const float* items;
  int64_t line_stride, depth_stride;
};

// out[line] = out[line] * keep + the sum over depth of scalars[line][depth] * vectors[depth], where
// a null `keep` is zero. Lines are rounded up to 16.
template <int Vectors>
NPU_OPS_INLINE void multiply(Scalars scalars, const float* vectors, int64_t lines, int64_t depth,
                             const F32* keep, float* out) {
  constexpr int kLines = Vectors > 2 ? 4 : (Vectors == 2 && kRegisters < 32 ? 4 : 8);
  constexpr int kRows = Vectors * kLanes;
  for (int64_t first = 0; first < lines; first += kLines, out += kLines * kRows) {
    F32 sums[kLines * Vectors];
    NPU_OPS_UNROLL
    for (int i = 0; i < kLines * Vectors; ++i)
      sums[i] = keep ? load<F32>(out + i * kLanes) * keep[i % Vectors] : F32{};
    const float* items = scalars.items + first * scalars.line_stride;
    for (int64_t step = 0; step < depth; ++step, items += scalars.depth_stride) {
      F32 across[Vectors];
      NPU_OPS_UNROLL
      for (int v = 0; v < Vectors; ++v) across[v] = load<F32>(vectors + step * kRows + v * kLanes);
      NPU_OPS_UNROLL
      for (int i = 0; i < kLines * Vectors; ++i) {
        sums[i] = add_product(sums[i], across[i % Vectors],
                              splat(items[i / Vectors * scalars.line_stride]));
      }
    }
    NPU_OPS_UNROLL
    for (int i = 0; i < kLines * Vectors; ++i) store(out + i * kLanes, sums[i]);
  }
}

template <int Vectors>
void attend_vectors(const Panel& panel, TileSpan span, const float* keys, int64_t key_stride,
                    const float* values, int64_t value_stride) {
  constexpr int kRows = Vectors * kLanes;
  constexpr int64_t kChannelsInL1 = (16 << 10) / (4 * kRows);
  alignas(64) float weights[kTileKeys * kRows];
  F32 keep[Vectors];
  for (F32& each : keep) each = splat(1.0f);
  for (int64_t channel = 0; channel < panel.key_width; channel += kChannelsInL1) {
    multiply<Vectors>({keys + channel, key_stride, 1}, panel.queries + channel * kRows, span.count,
                      lesser(kChannelsInL1, panel.key_width - channel), channel ? keep : nullptr,
                      weights);
  }
  for (int v = 0; v < Vectors; ++v) {
    keep[v] = weigh<1>(panel, v * kLanes, span, weights + v * kLanes, span.count, kRows);
  }
  multiply<Vectors>({values, 1, value_stride}, weights, panel.value_width, span.count, keep,
                    panel.sums);
}

template <int Vectors = kWidestPanelVectors>
void attend_wide(const Panel& panel, TileSpan span, const float* keys, int64_t key_stride,
                 const float* values, int64_t value_stride) {
  if constexpr (Vectors > 1) {
    if (panel.rows < Vectors * kLanes) {
      return attend_wide<Vectors - 1>(panel, span, keys, key_stride, values, value_stride);
    }
  }
  attend_vectors<Vectors>(panel, span, keys, key_stride, values, value_stride);
}

}  // namespace
}  // namespace npu_ops
