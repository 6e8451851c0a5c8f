// Attention on AMX, in blocks of two by two matrices. Logits have one query in each lane, which
// suits the softmax. The weights are then transposed, since they are far fewer than the values.
#pragma once

#include "isa/x86_64/amx.h"
#include "isa/x86_64/bfloat16.h"
#include "kernels/attention/line_prefetcher.h"
#include "kernels/attention/softmax.h"
#include "kernels/common/transpose.h"

namespace npu_ops {
namespace {

constexpr int kStepKeys = 2 * kMatrixRows;
// A run's values are [block of channels][step][half of the block] matrices of [key pair][channel].
constexpr int kRunBlockWords = kRunKeys / 2 * kBlockChannels;

NPU_OPS_INLINE void prefetch(LinePrefetcher::Lines lines) {
  for (int64_t i = 0; i < lines.count; ++i) prefetch_to_l2(lines.addresses[i]);
}

// Keys from `count` on are zero, so that their weights of zero make no NaN.
NPU_OPS_INLINE void pair_values(const StagedTile& tile, int64_t first, int64_t count,
                                const Run& run, LinePrefetcher& prefetcher) {
  const int64_t stride = tile.value_stride;
  float* out = run.values + (run.span.count + first) / 2 * kBlockChannels;
  for (int64_t word = 0; word < run.value_width / 2; word += kLanes, out += kRunBlockWords) {
    prefetch(prefetcher.take(4, INT64_MAX));
    const float* row = tile.values + first * stride + word;
    for (int64_t pair = 0; pair < kMatrixRows; ++pair, row += 2 * stride) {
      const int64_t left = count - first - 2 * pair;
      interleave_halves(left > 0 ? load<U32>(row) : U32{},
                        left > 1 ? load<U32>(row + stride) : U32{}, out + pair * kLanes,
                        out + kMatrixWords + pair * kLanes);
    }
  }
}

// For kStepKeys keys.
template <int Vectors>
NPU_OPS_INLINE void find_logits(const Panel& panel, const float* keys, int64_t stride,
                                float* logits, LinePrefetcher& prefetcher) {
  constexpr int kRows = Vectors * kLanes, kNextVector = kRunKeys * kLanes;
  zero_matrix<0>(), zero_matrix<1>(), zero_matrix<2>(), zero_matrix<3>();
  for (int64_t word = 0; word < panel.key_width / 2; word += kLanes) {
    const float* const queries = panel.queries + word * kRows;
    load_matrix<4>(keys + word, 4 * stride);
    stream_matrix<6>(queries, 4 * kRows);
    add_bfloat16_product<0, 4, 6>();
    load_matrix<5>(keys + kMatrixRows * stride + word, 4 * stride);
    add_bfloat16_product<2, 5, 6>();
    if constexpr (Vectors == 2) {
      stream_matrix<7>(queries + kLanes, 4 * kRows);
      add_bfloat16_product<1, 4, 7>(), add_bfloat16_product<3, 5, 7>();
    }
    prefetch(prefetcher.take(4, INT64_MAX));
  }
  float* const later = logits + kMatrixWords;
  store_matrix<0>(logits, kVectorBytes), store_matrix<2>(later, kVectorBytes);
  if constexpr (Vectors == 2)
    store_matrix<1>(logits + kNextVector, kVectorBytes),
        store_matrix<3>(later + kNextVector, kVectorBytes);
}

void extend_run(const Panel* panels, int64_t panel_count, const StagedTile& tile, int64_t count,
                const Run& run) {
  const MatrixScope scope;
  const int64_t blocks = (panel_count * panels->key_width + run.value_width) / kBlockChannels;
  LinePrefetcher prefetcher(tile, 4 * blocks * ceil_div(count, kStepKeys));
  for (int64_t first = 0; first < count; first += kStepKeys) {
    pair_values(tile, first, count, run, prefetcher);
    const float* const keys = tile.keys + first * tile.key_stride;
    for (int64_t i = 0; i < panel_count; ++i) {
      float* const logits =
          run.logits + i * kRunKeys * kMatrixPanel + (run.span.count + first) * kLanes;
      if (panels[i].rows == kLanes) {
        find_logits<1>(panels[i], keys, tile.key_stride, logits, prefetcher);
      } else {
        find_logits<2>(panels[i], keys, tile.key_stride, logits, prefetcher);
      }
    }
  }
}

// Three bfloat16 parts hold a float32 weight. Each takes a little less than what is left, since a
// later part of 0 or less would make NaN of an infinite value.
constexpr int kExactParts = 3;
constexpr float kMostOfWeight = 1 - 0x1p-7f;

NPU_OPS_INLINE F32 low_item(U32 pairs) { return (F32)(pairs << 16); }
NPU_OPS_INLINE F32 high_item(U32 pairs) { return (F32)(pairs & 0xffff0000); }

NPU_OPS_INLINE void apply_key_factors(const Panel& panel, int64_t first_row, const Run& run,
                                      float* logits) {
  F32 query_sums{};
  for (int64_t word = 0; word < panel.key_width / 2; ++word) {
    const U32 pairs = load<U32>(panel.queries + word * panel.rows + first_row);
    query_sums += low_item(pairs) + high_item(pairs);
  }
  for (int64_t key = 0; key < run.span.count; ++key, logits += kLanes) {
    const RowFactors& row = run.factors[key];
    const F32 shift =
        row.key_bias == 0 ? F32{} : query_sums * row.key_bias;  // even for infinite sums
    store(logits, add_product(shift, load<F32>(logits), splat(row.key_scale)));
  }
}

// For 16 rows from `first_row` on. The weights become Parts [row][key pair] matrices for each step,
// and the rows' sums are made ready to take them.
template <int Parts>
void find_weights(const Panel& panel, int64_t first_row, const Run& run, float* logits,
                  float* weights) {
  const int64_t steps = ceil_div(run.span.count, kStepKeys);
  if constexpr (Parts > 1) apply_key_factors(panel, first_row, run, logits);
  const F32 decay = weigh<1>(panel, first_row, run.span, logits, steps * kStepKeys, kLanes);
  F32 shift{};
  for (int64_t step = 0; step < steps; ++step) {
    U32 pairs[Parts][kMatrixRows];
    for (int i = 0; i < kMatrixRows; ++i, logits += 2 * kLanes) {
      F32 even = load<F32>(logits), odd = load<F32>(logits + kLanes);
      if constexpr (Parts > 1) {
        const RowFactors* const rows = run.factors + step * kStepKeys + 2 * i;
        shift += add_product(even * rows[0].value_bias, odd, splat(rows[1].value_bias));
        even *= rows[0].value_scale, odd *= rows[1].value_scale;
      }
      NPU_OPS_UNROLL
      for (int part = 1; part < Parts; ++part) {
        pairs[part][i] = as_bfloat16_pairs(even * kMostOfWeight, odd * kMostOfWeight);
        even -= low_item(pairs[part][i]), odd -= high_item(pairs[part][i]);
      }
      pairs[0][i] = as_bfloat16_pairs(even, odd);
    }
    for (int part = 0; part < Parts; ++part, weights += kMatrixWords)
      transpose(reinterpret_cast<const float*>(pairs[part]), kMatrixRows, kLanes, kLanes, weights,
                kLanes);
  }
  for (int row = 0; row < kLanes; ++row) {
    if (decay[row] == 1 && shift[row] == 0) continue;
    const F32 own_decay = splat(decay[row]), own_shift = splat(shift[row]);
    float* const sums = panel.sums + (first_row + row) * panel.value_width;
    for (int64_t i = 0; i < run.value_width; i += kLanes)
      store(sums + i, add_product(own_shift, load<F32>(sums + i), own_decay));
  }
}

template <int Vectors, int Parts>
void add_values(const Panel& panel, const Run& run, float* logits) {
  alignas(64) float weights[Vectors][kRunKeys / kStepKeys][Parts][kMatrixWords];
  for (int v = 0; v < Vectors; ++v)
    find_weights<Parts>(panel, v * kLanes, run, logits + v * kRunKeys * kLanes,
                        reinterpret_cast<float*>(weights[v]));
  const int64_t steps = ceil_div(run.span.count, kStepKeys), stride = 4 * panel.value_width;
  for (int64_t channel = 0; channel < run.value_width; channel += kBlockChannels) {
    float* const sums = panel.sums + channel;
    const int64_t later = kMatrixRows * panel.value_width;
    load_matrix<0>(sums, stride), load_matrix<1>(sums + kLanes, stride);
    if constexpr (Vectors == 2)
      load_matrix<2>(sums + later, stride), load_matrix<3>(sums + later + kLanes, stride);
    const float* values = run.values + channel / kBlockChannels * kRunBlockWords;
    for (int64_t step = 0; step < steps; ++step, values += 2 * kMatrixWords) {
      stream_matrix<6>(values, kVectorBytes), stream_matrix<7>(values + kMatrixWords, kVectorBytes);
      for (int part = 0; part < Parts; ++part) {
        load_matrix<4>(weights[0][step][part], kVectorBytes);
        add_bfloat16_product<0, 4, 6>(), add_bfloat16_product<1, 4, 7>();
        if constexpr (Vectors == 2) {
          load_matrix<5>(weights[1][step][part], kVectorBytes);
          add_bfloat16_product<2, 5, 6>(), add_bfloat16_product<3, 5, 7>();
        }
      }
    }
    store_matrix<0>(sums, stride), store_matrix<1>(sums + kLanes, stride);
    if constexpr (Vectors == 2)
      store_matrix<2>(sums + later, stride), store_matrix<3>(sums + later + kLanes, stride);
  }
}

void finish_run(const Panel* panels, int64_t panel_count, const Run& run) {
  const MatrixScope scope;
  for (int64_t i = 0; i < panel_count; ++i) {
    float* const logits = run.logits + i * kRunKeys * kMatrixPanel;
    if (panels[i].rows == kLanes) {
      (run.factors ? add_values<1, kExactParts> : add_values<1, 1>)(panels[i], run, logits);
    } else {
      (run.factors ? add_values<2, kExactParts> : add_values<2, 1>)(panels[i], run, logits);
    }
  }
}

}  // namespace
}  // namespace npu_ops
