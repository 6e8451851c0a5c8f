// The indexer's two rotations: rope, and the Hadamard transform.
#pragma once

#include "kernels/common/shuffle.h"

namespace npu_ops {
namespace {

NPU_OPS_INLINE void rope_on_halves(const Rope& rope, float* x) {
  float* const y = x + rope.pairs;
  int64_t i = 0;
  for (; i + kLanes <= rope.pairs; i += kLanes) {
    const F32 a = load<F32>(x + i), b = load<F32>(y + i);
    const F32 cos = load<F32>(rope.cos + i), sin = load<F32>(rope.sin + i);
    store(x + i, a * cos - b * sin);
    store(y + i, b * cos + a * sin);
  }
  for (; i < rope.pairs; ++i) {
    const float a = x[i], b = y[i];
    x[i] = a * rope.cos[i] - b * rope.sin[i];
    y[i] = b * rope.cos[i] + a * rope.sin[i];
  }
}

NPU_OPS_INLINE void rope_on_neighbours(const Rope& rope, float* x) {
  int64_t i = 0;
  for (; i + kLanes <= 2 * rope.pairs; i += kLanes) {
    const F32 own = load<F32>(x + i);
    store(x + i, own * load<F32>(rope.cos + i) + Partners<1>::swap(own) * load<F32>(rope.sin + i));
  }
  for (; i < 2 * rope.pairs; i += 2) {
    const float a = x[i], b = x[i + 1];
    x[i] = a * rope.cos[i] + b * rope.sin[i];
    x[i + 1] = b * rope.cos[i + 1] + a * rope.sin[i + 1];
  }
}

// The steps from `gap` on, and then the factor.
NPU_OPS_INLINE void finish_hadamard(float* x, int64_t width, int64_t gap, float factor) {
  for (; gap < width; gap *= 2) {
    for (int64_t start = 0; start < width; start += 2 * gap) {
      for (int64_t i = start; i < start + gap; ++i) {
        const float p = x[i], q = x[i + gap];
        x[i] = p + q;
        x[i + gap] = p - q;
      }
    }
  }
  for (int64_t i = 0; i < width; ++i) x[i] *= factor;
}

// The steps within each Width channels, in registers.
template <int Width>
NPU_OPS_INLINE void hadamard_in_steps(float* x, int64_t width, float factor) {
  for (int64_t start = 0; start < width; start += Width) {
    F32 vectors[Width / kLanes];
    NPU_OPS_UNROLL
    for (int v = 0; v < Width / kLanes; ++v)
      vectors[v] = butterflies_within(load<F32>(x + start + v * kLanes));
    butterflies_between<Width / kLanes>(vectors);
    NPU_OPS_UNROLL
    for (int v = 0; v < Width / kLanes; ++v)
      store(x + start + v * kLanes, vectors[v] * (width == Width ? factor : 1.0f));
  }
  if (width > Width) finish_hadamard(x, width, Width, factor);
}

void rotate_index_rows(const Rope& shared_rope, bool hadamard, float* rows, int64_t count,
                       int64_t width) {
  const Rope rope = shared_rope;  // a copy that the stores cannot alias
  const float factor = 1 / __builtin_sqrt(width);
  for (float* row = rows; row < rows + count * width; row += width) {
    rope.interleaved ? rope_on_neighbours(rope, row + rope.first)
                     : rope_on_halves(rope, row + rope.first);
    if (!hadamard) continue;
    if (width >= 128) {
      hadamard_in_steps<128>(row, width, factor);
    } else if (width >= 32) {
      hadamard_in_steps<32>(row, width, factor);
    } else {
      finish_hadamard(row, width, 1, factor);
    }
  }
}

}  // namespace
}  // namespace npu_ops
