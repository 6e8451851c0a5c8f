// The indexer's inner loop: dot products, ReLU, the head sum and the key scale, a tile at a time.
//
// Each lane is one key, so every ISA sums a key's heads in the same order:
//   total = fma(weight[h], relu(dot[h]), total) for h = 0, 1, ...;  score = total * key_scale
#pragma once

#include "kernels/pack.h"

namespace npu_ops {
namespace {

// Ascend's rounding has a shorter form for heads narrow enough to keep every dot below 2^23.
enum class Rounding { kNone, kAscendNarrow, kAscendWide };
constexpr int64_t kLeastWideWidth = (1 << 23) / (128 * 128);

// Ascend's is fp16(dot / 2048) * 2048 for a whole number dot >= 0, which is never subnormal in
// fp16. Adding dot * 2^13 and taking it off again rounds to 11 bits, ties to even, with no
// conversion.
template <Rounding Mode>
NPU_OPS_INLINE F32 rounded(F32 dot) {
  if constexpr (Mode == Rounding::kAscendNarrow) {
    return fused_multiply_add(dot, splat(-8192.0f), dot * 8193.0f);
  } else if constexpr (Mode == Rounding::kAscendWide) {
    const F32 spread = dot * 8193.0f;
    // fp16 ends at a dot of 2^27; so does fp32 after this scaling.
    return (spread + (dot - spread)) * 0x1p101f * 0x1p-101f;
  } else {
    return dot;
  }
}

NPU_OPS_INLINE F32 activation(F32 dot) { return relu(dot); }
NPU_OPS_INLINE F32 activation(U32 dot) {
  const I32 value = (I32)dot;
  return __builtin_convertvector(value > 0 ? value : I32{}, F32);
}

// One bit pattern for zero and one for NaN, whatever the ISA made.
NPU_OPS_INLINE F32 canonical(F32 score) {
  return score == score ? score + 0.0f : splat(__builtin_nanf(""));
}

// Asks for the next tile's keys a few at a time: a burst would overrun the miss buffers and stall.
class Prefetcher {
 public:
  Prefetcher(const char* const* keys, int64_t count, int64_t key_bytes, int64_t keys_per_call)
      : next_(keys), end_(keys + count), key_bytes_(key_bytes), keys_per_call_(keys_per_call) {}

  NPU_OPS_INLINE void advance() {
    for (int64_t i = 0; i < keys_per_call_ && next_ != end_; ++i, ++next_) {
      for (int64_t byte = 0; byte < key_bytes_; byte += 64) __builtin_prefetch(*next_ + byte);
    }
  }

 private:
  const char* const* next_;
  const char* const* const end_;
  const int64_t key_bytes_, keys_per_call_;
};

// The dot products of one head group with one panel of keys, into dots[head * Stride + vector].
template <class Dot, int Stride>
NPU_OPS_INLINE void multiply_panel(const U32* keys, int64_t words, const HeadGroupHeader& header,
                                   const U32* key_excess, typename Dot::Sum* dots) {
  constexpr int kVectors = Dot::kKeyVectors;
  typename Dot::Sum sums[kHeadGroup][kVectors];
  NPU_OPS_UNROLL
  for (int head = 0; head < kHeadGroup; ++head) {
    NPU_OPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      sums[head][v] = typename Dot::Sum{};
      if constexpr (Dot::kQueryExcess) sums[head][v] += header.start[head];
      if constexpr (Dot::kKeyExcess) sums[head][v] -= key_excess[v];
    }
  }

  const auto* query = reinterpret_cast<const uint32_t*>(&header + 1);
  const U32* const end = keys + words * kVectors;
  do {
    NPU_OPS_UNROLL
    for (int step = 0; step < Dot::kUnrolledSteps; ++step) {
      static_assert(kHeadGroup == 4);
      Dot::template step<0>(sums[0], keys, query);
      Dot::template step<1>(sums[1], keys, query);
      Dot::template step<2>(sums[2], keys, query);
      Dot::template step<3>(sums[3], keys, query);
      query += Dot::kStepWords * kHeadGroup;
      keys += Dot::kStepWords * kVectors;
    }
  } while (keys != end);

  NPU_OPS_UNROLL
  for (int head = 0; head < kHeadGroup; ++head) {
    NPU_OPS_UNROLL
    for (int v = 0; v < kVectors; ++v) dots[head * Stride + v] = sums[head][v];
  }
}

// Not inlined, so that the registers are allotted for these loops alone.
template <class Format, Rounding Mode>
__attribute__((noinline)) void sum_heads(const IndexerShape& shape, const KeyTile<Format>& tile,
                                         const void* packed_query, Prefetcher& prefetcher,
                                         F32* __restrict totals) {
  using Dot = typename Format::Dot;
  constexpr int kVectors = KeyTile<Format>::kVectors;
  // The sum's long dependency chains would stall the products if the two were mixed. So a block of
  // heads, small enough to stay in L1, is multiplied first and summed after.
  constexpr int kBlockHeads = 16;
  typename Dot::Sum dots[kBlockHeads * kVectors];
  float weights[kBlockHeads];

  const int64_t words = words_per_row<Format>(shape.width);
  const int64_t group_bytes = head_group_bytes<Format>(shape.width);
  const char* group = static_cast<const char*>(packed_query);
  for (int64_t left = shape.heads; left > 0; left -= kBlockHeads) {
    const int heads = lesser(left, kBlockHeads);
    for (int head = 0; head < heads; head += kHeadGroup, group += group_bytes) {
      const auto& header = *reinterpret_cast<const HeadGroupHeader*>(group);
      prefetcher.advance();
      std::memcpy(weights + head, header.weight, sizeof header.weight);
      for (int v = 0; v < kVectors; v += Dot::kKeyVectors) {
        multiply_panel<Dot, kVectors>(tile.words + v * words, words, header, tile.excess + v,
                                      dots + head * kVectors + v);
      }
    }

    F32 sums[kVectors];
    NPU_OPS_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[v] = totals[v];
    for (int head = 0; head < heads; ++head) {
      NPU_OPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const typename Dot::Sum dot = dots[head * kVectors + v];
        sums[v] = fused_multiply_add(splat(weights[head]), rounded<Mode>(activation(dot)), sums[v]);
      }
    }
    NPU_OPS_UNROLL
    for (int v = 0; v < kVectors; ++v) totals[v] = sums[v];
  }
}

template <class Format>
auto choose_sum_heads(const IndexerShape& shape) {
  if constexpr (Format::Dot::kInteger) {
    if (shape.ascend_rounding) {
      return shape.width < kLeastWideWidth ? sum_heads<Format, Rounding::kAscendNarrow>
                                           : sum_heads<Format, Rounding::kAscendWide>;
    }
  }
  return sum_heads<Format, Rounding::kNone>;
}

template <class Format>
void score(const IndexerShape& shape, const KeySpan& span, const RowInSpan* rows, int row_count,
           void* tile_memory) {
  using Tile = KeyTile<Format>;
  Tile tile{static_cast<U32*>(tile_memory), {}};
  const auto sum_row = choose_sum_heads<Format>(shape);
  const bool contiguous = span.channel_stride == Format::kItemBytes;
  const int64_t key_bytes = contiguous ? shape.width * Format::kItemBytes : 0;
  const int64_t prefetches = ceil_div(Tile::kKeys, ceil_div(shape.heads, kHeadGroup));

  for (int64_t base = 0; base < span.count; base += Tile::kKeys) {
    tile.pack(span.keys + base, shape.width, span.channel_stride);
    Prefetcher prefetcher(span.keys + base + Tile::kKeys, Tile::kKeys, key_bytes, prefetches);

    for (const RowInSpan* row = rows; row != rows + row_count; ++row) {
      const int64_t first = greater(base, row->first), last = lesser(base + Tile::kKeys, row->last);
      if (first >= last) continue;

      F32 totals[Tile::kVectors] = {};
      sum_row(shape, tile, row->packed_query, prefetcher, totals);
      NPU_OPS_UNROLL
      for (int v = 0; v < Tile::kVectors; ++v) {
        totals[v] = canonical(totals[v] * load<F32>(span.scales + base + v * kLanes));
      }

      float* const out = row->scores + (first - row->first);
      if (last - first == Tile::kKeys) {
        NPU_OPS_UNROLL
        for (int v = 0; v < Tile::kVectors; ++v) store(out + v * kLanes, totals[v]);
      } else {
        std::memcpy(out, reinterpret_cast<const char*>(totals) + 4 * (first - base),
                    4 * (last - first));
      }
    }
  }
}

}  // namespace
}  // namespace npu_ops
