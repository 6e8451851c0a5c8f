// A tile of packed keys, and its dot products with one group of heads.
#pragma once

#include "kernels/indexer/pack.h"

namespace npu_ops {
namespace {

// keys is [word][vector] up to `end`, key_excess is [vector], and sums is [head][vector].
template <class Dot>
NPU_OPS_INLINE void multiply_keys(const U32* keys, const U32* end, const U32* key_excess,
                                  const char* group, typename Dot::Sum (*out)[Dot::kKeyVectors]) {
  constexpr int kVectors = Dot::kKeyVectors;
  const auto* header = reinterpret_cast<const HeadGroupHeader*>(group);
  typename Dot::Sum sums[kHeadGroup][kVectors];
  NPU_OPS_UNROLL
  for (int head = 0; head < kHeadGroup; ++head) {
    NPU_OPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      sums[head][v] = typename Dot::Sum{};
      if constexpr (Dot::kQueryExcess) sums[head][v] += header->start[head];
      if constexpr (Dot::kKeyExcess) sums[head][v] -= key_excess[v];
    }
  }

  const auto* query = reinterpret_cast<const uint32_t*>(header + 1);
  do {
    NPU_OPS_UNROLL
    for (int step = 0; step < Dot::kUnrolledSteps; ++step) {
      static_assert(kHeadGroup == 4);
      Dot::template step<0>(sums[0], keys, query);
      Dot::template step<1>(sums[1], keys, query);
      Dot::template step<2>(sums[2], keys, query);
      Dot::template step<3>(sums[3], keys, query);
      query += Dot::kStepWords * kHeadGroup;
      keys += Dot::kStepKeyWords * kVectors;
    }
  } while (keys != end);

  NPU_OPS_UNROLL
  for (int head = 0; head < kHeadGroup; ++head) {
    NPU_OPS_UNROLL
    for (int v = 0; v < kVectors; ++v) out[head][v] = sums[head][v];
  }
}

// The usual tile: as many keys as a Format's Dot holds in registers, as [word][vector].
template <class Format>
class KeyTile {
 public:
  using Dot = typename Format::Dot;
  static constexpr int kItemBytes = Format::kItemBytes;
  static constexpr int kVectors = Dot::kKeyVectors;
  static constexpr int kGroupHeads = kHeadGroup;

  static int64_t bytes(const IndexerShape& shape) {
    return words_per_row<Format>(shape.width) * kVectors * kVectorBytes;
  }
  // Of one head group in a packed query. It starts with a HeadGroupHeader.
  static int64_t group_bytes(int64_t width) { return head_group_bytes<Format>(width); }
  static void pack_query(const IndexerShape& shape, const QueryRow& query, void* packed) {
    pack_head_groups<Format>(shape, query, static_cast<char*>(packed), group_bytes(shape.width));
  }

  KeyTile(void* memory, int64_t width)
      : width_(width),
        words_(static_cast<U32*>(memory)),
        end_(words_ + words_per_row<Format>(width) * kVectors) {}

  void pack(const char* const* keys, int64_t channel_stride) {
    for (int vector = 0; vector < kVectors; ++vector) {
      U32* const column = words_ + vector;
      U32 sum{};
      for_each_step<Format, false>(keys + vector * kLanes, width_, channel_stride,
                                   [&](int64_t index, const U32* step) {
                                     for (int i = 0; i < Dot::kStepWords; ++i)
                                       column[(index + i) * kVectors] = step[i];
                                     if constexpr (Dot::kKeyExcess)
                                       sum = Dot::key_excess(sum, step);
                                   });
      excess_[vector] = sum;
    }
  }

  // Fills dots[head][vector] for one head group.
  NPU_OPS_INLINE void multiply(const char* group, typename Dot::Sum (*dots)[kVectors]) const {
    multiply_keys<Dot>(words_, end_, excess_, group, dots);
  }

 private:
  const int64_t width_;
  U32 *const words_, *const end_;
  U32 excess_[kVectors];
};

}  // namespace
}  // namespace npu_ops
