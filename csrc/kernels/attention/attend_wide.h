// Attention for many queries, as two matrix products. Queries lie across the lanes and the staged
// keys and values are broadcast, so there is no horizontal step.
#pragma once

#include "kernels/attention/line_prefetcher.h"
#include "kernels/attention/softmax.h"

namespace npu_ops {
namespace {

constexpr int kWidestPanelVectors = kRegisters < 32 ? 3 : 4;

// How two 32-bit words multiply. Here each is one fp32; an instruction set may pack more in.
struct Float32Words {
  static constexpr int kItems = 1;

  static NPU_OPS_INLINE F32 add(F32 sum, U32 a, U32 b) { return add_product(sum, (F32)a, (F32)b); }
  // From kItems vectors of weights, `stride` floats apart.
  static NPU_OPS_INLINE U32 pack(const float* weights, int64_t) { return load<U32>(weights); }
};

// A matrix whose words are broadcast.
struct Scalars {
  const float* words;
  int64_t line_stride, depth_stride;
};

// Calls finish(line, v, start(line, v) + the sum over depth of scalars[line][depth] *
// vectors[depth][v]). Lines are rounded up to 16.
template <class Words, int Vectors, class Start, class Finish>
NPU_OPS_INLINE void multiply_lines(Scalars scalars, const float* vectors, int64_t lines,
                                   int64_t depth, LinePrefetcher& prefetcher, Start start,
                                   Finish finish) {
  constexpr int kLines = kRegisters < 32 ? (Vectors == 1 ? 8 : 4)
                                         : (Vectors == 1   ? 16
                                            : Vectors == 2 ? 8
                                                           : 4);
  constexpr int kRows = Vectors * kLanes;
  for (int64_t first = 0; first < lines; first += kLines) {
    const auto upcoming = prefetcher.take(kLines * depth, depth);
    decltype(start(0, 0)) sums[kLines * Vectors];
    NPU_OPS_UNROLL
    for (int i = 0; i < kLines * Vectors; ++i) sums[i] = start(first + i / Vectors, i % Vectors);
    const float* words = scalars.words + first * scalars.line_stride;
    for (int64_t step = 0; step < depth; ++step, words += scalars.depth_stride) {
      if (step < upcoming.count) prefetch_to_l2(upcoming.addresses[step]);
      U32 across[Vectors];
      NPU_OPS_UNROLL
      for (int v = 0; v < Vectors; ++v) across[v] = load<U32>(vectors + step * kRows + v * kLanes);
      NPU_OPS_UNROLL
      for (int i = 0; i < kLines * Vectors; ++i) {
        const U32 word = splat(load<uint32_t>(words + i / Vectors * scalars.line_stride));
        sums[i] = Words::add(sums[i], across[i % Vectors], word);
      }
    }
    NPU_OPS_UNROLL
    for (int i = 0; i < kLines * Vectors; ++i) finish(first + i / Vectors, i % Vectors, sums[i]);
  }
}

// out[line] = out[line] * keep + the product, where a null `keep` is zero.
template <class Words, int Vectors>
NPU_OPS_INLINE void multiply(Scalars scalars, const float* vectors, int64_t lines, int64_t depth,
                             const F32* keep, float* out, LinePrefetcher& prefetcher) {
  multiply_lines<Words, Vectors>(
      scalars, vectors, lines, depth, prefetcher,
      [=](int64_t line, int v) NPU_OPS_INLINE_LAMBDA {
        return keep ? load<F32>(out + (line * Vectors + v) * kLanes) * keep[v] : F32{};
      },
      [=](int64_t line, int v, F32 sum)
          NPU_OPS_INLINE_LAMBDA { store(out + (line * Vectors + v) * kLanes, sum); });
}

template <class Words, int Vectors>
void attend_vectors(const Panel& panel, TileSpan span, const StagedTile& tile) {
  constexpr int kRows = Vectors * kLanes;
  constexpr int64_t kWordsInL1 = lesser(96, (16 << 10) / (4 * kRows));
  const int64_t key_words = panel.key_width / Words::kItems,
                steps = ceil_div(span.count, Words::kItems);
  alignas(64) float weights[kTileKeys * kRows];
  LinePrefetcher prefetcher(tile, key_words * span.count + panel.value_width * steps);
  F32 keep[Vectors];
  for (F32& each : keep) each = splat(1.0f);
  for (int64_t word = 0; word < key_words; word += kWordsInL1) {
    multiply<Words, Vectors>({tile.keys + word, tile.key_stride, 1}, panel.queries + word * kRows,
                             span.count, lesser(kWordsInL1, key_words - word),
                             word ? keep : nullptr, weights, prefetcher);
  }
  for (int v = 0; v < Vectors; ++v) {
    keep[v] = weigh<1>(panel, v * kLanes, span, weights + v * kLanes, steps * Words::kItems, kRows);
  }
  for (int64_t i = 0; Words::kItems > 1 && i < steps * Vectors; ++i) {
    const float* const unpacked =
        weights + i / Vectors * Words::kItems * kRows + i % Vectors * kLanes;
    store(weights + i * kLanes, Words::pack(unpacked, kRows));
  }
  multiply<Words, Vectors>({tile.values, 1, tile.value_stride}, weights, panel.value_width, steps,
                           keep, panel.sums, prefetcher);
}

template <class Words, int Vectors = kWidestPanelVectors>
void attend_wide(const Panel& panel, TileSpan span, const StagedTile& tile) {
  if constexpr (Vectors > 1) {
    if (panel.rows < Vectors * kLanes) return attend_wide<Words, Vectors - 1>(panel, span, tile);
  }
  attend_vectors<Words, Vectors>(panel, span, tile);
}

}  // namespace
}  // namespace npu_ops
