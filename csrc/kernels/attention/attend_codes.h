// Attention in integers on int8 rows, for rounding="fast". A query is quantised once for each group
// of channels. The weights take on the values' scales, and are quantised for each tile and group.
//
// Dot::multiply(sum, unsigned bytes, signed bytes) adds four products to each lane.
#pragma once

#include "kernels/attention/attend_wide.h"

namespace npu_ops {
namespace {

// Keeps a reciprocal finite, and a step normal.
constexpr float kLeastPeak = 0x1p-110f;

// Sizes order as their bits do, with NaN on top, so that it reaches the result.
NPU_OPS_INLINE F32 larger_size(F32 peak, F32 value) {
  return (F32)larger((I32)peak, (I32)value & 0x7fffffff);
}

// Rounds four vectors, `stride` floats apart, times `factor`, into the bytes of one.
NPU_OPS_INLINE U32 round_to_bytes(const float* values, int64_t stride, F32 factor) {
  U32 word{};
  NPU_OPS_UNROLL
  for (int i = 0; i < 4; ++i) {
    const F32 shifted = add_product(splat(0x1.8p23f), load<F32>(values + i * stride), factor);
    word |= ((U32)shifted & 0xff) << 8 * i;
  }
  return word;
}

// A group's channels become its words, then its step, and then the start of its sums, which takes
// off the 128 that staging adds to the keys.
template <class Dot>
void quantise_queries(const Panel& panel, int64_t width, int64_t group_width) {
  const int64_t rows = panel.rows, words = group_width / 4;
  for (int64_t channel = 0; channel < width; channel += group_width) {
    for (int64_t row = 0; row < rows; row += kLanes) {
      float* const group = panel.queries + channel * rows + row;
      F32 peak = splat(kLeastPeak);
      for (int64_t i = 0; i < group_width; ++i)
        peak = larger_size(peak, load<F32>(group + i * rows));
      U32 excess{};
      for (int64_t i = 0; i < words; ++i) {
        const U32 word = round_to_bytes(group + 4 * i * rows, rows, 127.0f / peak);
        excess = Dot::multiply(excess, splat(0x80808080u), word);
        store(group + i * rows, word);
      }
      store(group + words * rows, peak / 127.0f);
      store(group + (words + 1) * rows, -excess);
    }
  }
}

inline void stage_key_codes(const TileRows& tile, int64_t count, float* out, int64_t stride) {
  typedef uint8_t Block __attribute__((vector_size(kBlockChannels)));
  const int64_t width = tile.format.width;
  for (int64_t i = 0; i < ceil_div(count, 16) * 16; ++i, out += stride) {
    const char* const row = tile.starts[i] + tile.offset;
    for (int64_t channel = 0; channel < width; channel += kBlockChannels)
      store(out + channel / 4, load<Block>(row + channel) ^ 0x80);
  }
}

// Weights are unsigned, so a negative scale gives its sign to the codes, where -128 becomes 127.
inline void stage_value_codes(const TileRows& tile, int64_t count, int64_t width, float* out,
                              int64_t stride) {
  const int64_t blocks = tile.format.width / kBlockChannels;
  for (int64_t first = 0; first < count; first += 4, out += stride) {
    for (int64_t channel = 0; channel < width; channel += kBlockChannels) {
      U32 words[kBlockChannels / kLanes] = {};
      NPU_OPS_UNROLL
      for (int i = 0; i < 4; ++i) {
        const char* const block = tile.starts[first + i] + tile.offset + channel;
        const bool negated = tile.scales[(first + i) * blocks + channel / kBlockChannels] < 0;
        NPU_OPS_UNROLL
        for (int v = 0; v < kBlockChannels / kLanes; ++v) {
          I32 codes = load_bytes(block + v * kLanes);
          if (__builtin_expect(negated, false)) codes = -larger(codes, splat(-127));
          words[v] |= ((U32)codes & 0xff) << 8 * i;
        }
      }
      std::memcpy(out + channel, words, sizeof words);
    }
  }
}

template <class Dot, bool AcrossIsSigned>
struct ByteWords {
  static NPU_OPS_INLINE U32 add(U32 sum, U32 across, U32 word) {
    return AcrossIsSigned ? Dot::multiply(sum, word, across) : Dot::multiply(sum, across, word);
  }
};

NPU_OPS_INLINE F32 as_floats(U32 sums) { return __builtin_convertvector((I32)sums, F32); }

template <class Dot, int Vectors>
NPU_OPS_INLINE void add_code_logits(const Panel& panel, int64_t count, const StagedCodes& keys,
                                    float* logits, LinePrefetcher& prefetcher) {
  constexpr int kRows = Vectors * kLanes;
  const int64_t words = keys.group_width / 4, blocks = keys.width / kBlockChannels;
  for (int64_t channel = 0; channel < keys.width; channel += keys.group_width) {
    const float *const group = panel.queries + channel * kRows, *const steps =
                                                                    group + words * kRows;
    const float* const scales = keys.scales + channel / kBlockChannels;
    multiply_lines<ByteWords<Dot, true>, Vectors>(
        {keys.words + channel / 4, keys.stride, 1}, group, count, words, prefetcher,
        [=](int64_t, int v) NPU_OPS_INLINE_LAMBDA { return load<U32>(steps + kRows + v * kLanes); },
        [=](int64_t key, int v, U32 sum) NPU_OPS_INLINE_LAMBDA {
          float* const logit = logits + key * kRows + v * kLanes;
          const F32 dot = as_floats(sum) * load<F32>(steps + v * kLanes);
          store(logit, add_product(load<F32>(logit), dot, splat(scales[key * blocks])));
        });
  }
}

template <class Dot, int Vectors>
NPU_OPS_INLINE void add_code_values(const Panel& panel, int64_t quads, const StagedCodes& values,
                                    const float* weights, const F32* keep,
                                    LinePrefetcher& prefetcher) {
  constexpr int kRows = Vectors * kLanes;
  const int64_t blocks = values.width / kBlockChannels;
  for (int64_t channel = 0; channel < panel.value_width; channel += values.group_width) {
    const float* const scales = values.scales + channel / kBlockChannels;
    alignas(64) float words[kTileKeys / 4 * kRows], scaled[kTileKeys * kLanes];
    F32 steps[Vectors];
    for (int v = 0; v < Vectors; ++v) {
      F32 peak = splat(kLeastPeak);
      for (int64_t key = 0; key < 4 * quads; ++key) {
        const F32 weight =
            load<F32>(weights + key * kRows + v * kLanes) * __builtin_fabsf(scales[key * blocks]);
        store(scaled + key * kLanes, weight);
        peak = larger_size(peak, weight);
      }
      const F32 factor = 255.0f / peak;
      for (int64_t i = 0; i < quads; ++i)
        store(words + i * kRows + v * kLanes,
              round_to_bytes(scaled + 4 * i * kLanes, kLanes, factor));
      steps[v] = peak * (1 / 255.0f);
    }
    float* const sums = panel.sums + channel * kRows;
    multiply_lines<ByteWords<Dot, false>, Vectors>(
        {values.words + channel, 1, values.stride}, words, values.group_width, quads, prefetcher,
        [](int64_t, int) NPU_OPS_INLINE_LAMBDA { return U32{}; },
        [&](int64_t line, int v, U32 sum) NPU_OPS_INLINE_LAMBDA {
          float* const place = sums + line * kRows + v * kLanes;
          store(place, add_product(load<F32>(place) * keep[v], as_floats(sum), steps[v]));
        });
  }
}

template <class Dot, int Vectors = kWidestPanelVectors>
void attend_codes(const Panel& panel, TileSpan span, const CodeTiles& tile) {
  constexpr int kRows = Vectors * kLanes;
  if constexpr (Vectors > 1) {
    if (panel.rows < kRows) return attend_codes<Dot, Vectors - 1>(panel, span, tile);
  }
  const int64_t rope_width = panel.key_width - tile.keys.width, quads = ceil_div(span.count, 4);
  LinePrefetcher prefetcher(
      tile.rope, (rope_width + tile.keys.width / 4) * span.count + panel.value_width * quads);
  alignas(64) float weights[kTileKeys * kRows];
  multiply<Float32Words, Vectors>({tile.rope.keys, tile.rope.key_stride, 1},
                                  panel.queries + tile.keys.width * kRows, span.count, rope_width,
                                  nullptr, weights, prefetcher);
  add_code_logits<Dot, Vectors>(panel, span.count, tile.keys, weights, prefetcher);
  F32 keep[Vectors];
  for (int v = 0; v < Vectors; ++v)
    keep[v] = weigh<1>(panel, v * kLanes, span, weights + v * kLanes, 4 * quads, kRows);
  add_code_values<Dot, Vectors>(panel, quads, tile.values, weights, keep, prefetcher);
}

template <class Dot>
constexpr CodeKernels kCodeKernels{quantise_queries<Dot>, stage_key_codes, stage_value_codes,
                                   attend_codes<Dot>};

}  // namespace
}  // namespace npu_ops
