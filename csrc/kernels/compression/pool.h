// The compressor's pooling: a softmax over tokens for each channel, and then an RMS norm.
#pragma once

#include "kernels/attention/softmax.h"
#include "kernels/kv_cache/row_reader.h"

namespace npu_ops {
namespace {

// The address may lie beyond the tensor, where a pointer may not.
NPU_OPS_INLINE void prefetch_ahead(const char* row, int64_t bytes) {
  prefetch_to_l2(reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(row) + bytes));
}

template <class Reader>
void pool_with(const Pool& shared_pool, const PoolTokens& tokens) {
  constexpr int kVectors = 2;
  const Pool pool = shared_pool;  // a copy that the stores cannot alias
  for (int64_t channel = 0; channel < padded_width(pool.width); channel += kVectors * kLanes) {
    const int64_t byte = channel * Reader::kItemBytes;
    F32 logits[kPoolTokens][kVectors], peak[kVectors], total[kVectors], sum[kVectors];
    NPU_OPS_UNROLL
    for (int v = 0; v < kVectors; ++v) peak[v] = load<F32>(pool.peaks + channel + v * kLanes);
    for (int i = 0; i < tokens.count; ++i) {
      Reader::template read<kVectors>(tokens.logits[i], 0, channel, logits[i]);
      NPU_OPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        logits[i][v] += load<F32>(tokens.biases[i] + channel + v * kLanes);
        peak[v] = larger(logits[i][v], peak[v]);
      }
    }

    NPU_OPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int64_t at = channel + v * kLanes;
      const F32 decay = power_of_two((load<F32>(pool.peaks + at) - peak[v]) * kLog2OfE);
      total[v] = load<F32>(pool.totals + at) * decay;
      sum[v] = load<F32>(pool.sums + at) * decay;
    }
    for (int i = 0; i < tokens.count; ++i) {
      NPU_OPS_UNROLL
      for (int line = 0; line < kVectors * kLanes * Reader::kItemBytes; line += 64) {
        prefetch_ahead(tokens.values[i], tokens.values_ahead + byte + line);
        prefetch_ahead(tokens.logits[i], tokens.logits_ahead + byte + line);
      }
      F32 values[kVectors];
      Reader::template read<kVectors>(tokens.values[i], 0, channel, values);
      NPU_OPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const F32 weight = power_of_two((logits[i][v] - peak[v]) * kLog2OfE);
        total[v] += weight;
        sum[v] = add_product(sum[v], weight, values[v]);
      }
    }
    NPU_OPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      store(pool.peaks + channel + v * kLanes, peak[v]);
      store(pool.totals + channel + v * kLanes, total[v]);
      store(pool.sums + channel + v * kLanes, sum[v]);
    }
  }
}

void add_to_pool(const Pool& pool, const PoolTokens& tokens) {
  if (tokens.dtype == DType::kBFloat16)
    return pool_with<PlainReader<2, load_bfloats>>(pool, tokens);
  if (tokens.dtype == DType::kFloat16) return pool_with<PlainReader<2, load_halves>>(pool, tokens);
  pool_with<PlainReader<4, load_floats>>(pool, tokens);
}

void normalise_pool(const Pool& pool, const float* weight, float eps) {
  const int64_t width = padded_width(pool.width);
  float* const sums = pool.sums;
  F32 squares{};
  for (int64_t i = 0; i < width; i += kLanes) {
    const F32 mean = load<F32>(sums + i) / load<F32>(pool.totals + i);
    store(sums + i, mean);
    squares = add_product(squares, mean, mean);
  }
  const float factor = 1 / __builtin_sqrtf(spread_sum<1>(squares)[0] / pool.width + eps);
  for (int64_t i = 0; i < width; i += kLanes)
    store(sums + i, load<F32>(sums + i) * factor * load<F32>(weight + i));
}

}  // namespace
}  // namespace npu_ops
