// The indexer's inner loop: dot products, ReLU, the head sum and the key scale, a tile at a time.
//
// Each lane is one key, so every ISA sums a key's heads in the same order:
//   total = fma(weight[h], relu(dot[h]), total) for h = 0, 1, ...;  score = total * key_scale
#pragma once

#include "kernels/indexer/tile.h"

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

// Not inlined, so that the registers are allotted for these loops alone.
template <class Tile, Rounding Mode>
__attribute__((noinline)) void sum_heads(const IndexerShape& shape, const Tile& tile,
                                         const void* packed_query, Prefetcher& prefetcher,
                                         F32* __restrict totals) {
  constexpr int kVectors = Tile::kVectors;
  // With 32 registers, a group's dots are summed where they are. With fewer, the sum's dependency
  // chains would stall the products, so a block of heads is multiplied first and summed after.
  constexpr int kBlockHeads = kRegisters < 32 ? 16 : kHeadGroup;
  typename Tile::Dot::Sum dots[kBlockHeads][kVectors];
  float weights[kBlockHeads];

  const int64_t group_bytes = Tile::group_bytes(shape.width);
  const char* group = static_cast<const char*>(packed_query);
  for (int64_t left = shape.heads; left > 0; left -= kBlockHeads) {
    const int heads = lesser(left, kBlockHeads);
    for (int head = 0; head < heads; head += kHeadGroup, group += group_bytes) {
      const auto& header = *reinterpret_cast<const HeadGroupHeader*>(group);
      prefetcher.advance();
      std::memcpy(weights + head, header.weight, sizeof header.weight);
      tile.multiply(group, dots + head);
    }

    F32 sums[kVectors];
    NPU_OPS_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[v] = totals[v];
    for (int head = 0; head < heads; ++head) {
      NPU_OPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const F32 term = rounded<Mode>(activation(dots[head][v]));
        sums[v] = fused_multiply_add(splat(weights[head]), term, sums[v]);
      }
    }
    NPU_OPS_UNROLL
    for (int v = 0; v < kVectors; ++v) totals[v] = sums[v];
  }
}

// A kind of tile may specialise this.
template <class Tile, Rounding Mode>
constexpr auto kSumHeads = sum_heads<Tile, Mode>;

template <class Tile>
auto choose_sum_heads(const IndexerShape& shape) {
  if constexpr (Tile::Dot::kInteger) {
    if (shape.ascend_rounding) {
      return shape.width < kLeastWideWidth ? kSumHeads<Tile, Rounding::kAscendNarrow>
                                           : kSumHeads<Tile, Rounding::kAscendWide>;
    }
  }
  return kSumHeads<Tile, Rounding::kNone>;
}

template <class Tile>
void score(const IndexerShape& shape, const KeySpan& span, const RowInSpan* rows, int row_count,
           void* tile_memory) {
  constexpr int kKeys = Tile::kVectors * kLanes;
  static_assert(kTileMultiple % kKeys == 0);
  Tile tile(tile_memory, shape.width);
  const auto sum_row = choose_sum_heads<Tile>(shape);
  const bool contiguous = span.channel_stride == Tile::kItemBytes;
  const int64_t key_bytes = contiguous ? shape.width * Tile::kItemBytes : 0;
  const int64_t prefetches = ceil_div(kKeys, ceil_div(shape.heads, kHeadGroup));

  for (int64_t base = 0; base < span.count; base += kKeys) {
    tile.pack(span.keys + base, span.channel_stride);
    Prefetcher prefetcher(span.keys + base + kKeys, kKeys, key_bytes, prefetches);

    for (const RowInSpan* row = rows; row != rows + row_count; ++row) {
      const int64_t first = greater(base, row->first), last = lesser(base + kKeys, row->last);
      if (first >= last) continue;

      F32 totals[Tile::kVectors] = {};
      sum_row(shape, tile, row->packed_query, prefetcher, totals);
      NPU_OPS_UNROLL
      for (int v = 0; v < Tile::kVectors; ++v) {
        totals[v] = canonical(totals[v] * load<F32>(span.scales + base + v * kLanes));
      }

      float* const out = row->scores + (first - row->first);
      if (last - first == kKeys) {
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
