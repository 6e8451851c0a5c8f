// The indexer on AMX. A product takes 16 heads and 16 keys, and leaves one key in each lane, so the
// heads are summed in the same order as on every other instruction set.
#pragma once

#include "isa/x86_64/amx.h"
#include "kernels/indexer/scorer.h"

namespace npu_ops {
namespace {

struct Int8MatrixDot : PlainDot<U32> {
  static constexpr int kProducts = 4;
  template <int Sum, int A, int B>
  static NPU_OPS_INLINE void add() {
    add_int8_product<Sum, A, B>();
  }
};

struct BFloat16MatrixDot : PlainDot<F32> {
  static constexpr int kProducts = 2;
  template <int Sum, int A, int B>
  static NPU_OPS_INLINE void add() {
    add_bfloat16_product<Sum, A, B>();
  }
};

// 64 keys as [step][vector] matrices. Each 64 stored bytes of a row give Format::kWords steps.
template <class Format>
class MatrixKeyTile {
 public:
  using Dot = typename Format::Dot;
  static constexpr int kItemBytes = Format::kItemBytes;
  static constexpr int kVectors = 4;
  static constexpr int kGroupHeads = kMatrixRows;

  static int64_t bytes(const IndexerShape& shape) {
    return steps(shape.width) * kVectors * kMatrixRows * kVectorBytes;
  }
  // A head group is a vector of weights, and then a matrix for each step.
  static int64_t group_bytes(int64_t width) {
    return (1 + steps(width) * kMatrixRows) * kVectorBytes;
  }

  static void pack_query(const IndexerShape& shape, const QueryRow& query, void* packed) {
    constexpr int kItems = kVectorBytes / kItemBytes;
    for (int64_t head = 0; head < ceil_div(shape.heads, kGroupHeads) * kGroupHeads; ++head) {
      const int64_t source = lesser(head, shape.heads - 1);  // spare heads are never summed
      char* const group =
          static_cast<char*>(packed) + head / kGroupHeads * group_bytes(shape.width);
      store(group + head % kGroupHeads * sizeof(float), head_weight(shape, query, source));
      U32* out = reinterpret_cast<U32*>(group) + 1 + head % kGroupHeads;
      for (int64_t first = 0; first < shape.width; first += kItems) {
        const char* const items =
            query.values + source * query.head_stride + first * query.channel_stride;
        U32 words[Format::kWords];
        Format::template expand<true>(read_items(items, query.channel_stride, shape.width - first),
                                      words);
        for (int i = 0; i < Format::kWords; ++i, out += kMatrixRows) *out = words[i];
      }
    }
  }

  MatrixKeyTile(void* memory, int64_t width)
      : width_(width), steps_(steps(width)), words_(static_cast<U32*>(memory)) {
    // `pack` may stop short of the last matrices' last rows.
    constexpr int64_t kLast = Format::kWords * kStepVectors;
    if (width * kItemBytes % kVectorBytes)
      std::memset(words_ + steps_ * kStepVectors - kLast, 0, kLast * kVectorBytes);
  }

  void pack(const char* const* keys, int64_t channel_stride) {
    for (int vector = 0; vector < kVectors; ++vector) {
      U32* const matrices = words_ + vector * kMatrixRows;
      for_each_step<Format, false>(
          keys + vector * kLanes, width_, channel_stride, [&](uint64_t index, const U32* word) {
            const uint64_t column = index / Format::kWords;
            const uint64_t step = column / kMatrixRows * Format::kWords + index % Format::kWords;
            matrices[step * kStepVectors + column % kMatrixRows] = *word;
          });
    }
  }

  // Starts a head group's products with two vectors of keys, in the registers of their numbers.
  template <int First>
  NPU_OPS_INLINE void multiply(const char* group) const {
    zero_matrix<First>(), zero_matrix<First + 1>();
    const U32* heads = reinterpret_cast<const U32*>(group) + 1;
    const U32* keys = words_ + First * kMatrixRows;
    for (int64_t step = 0; step < steps_; ++step, heads += kMatrixRows, keys += kStepVectors) {
      load_matrix<4 + First / 2>(heads, kVectorBytes);
      load_matrix<6>(keys, kVectorBytes);
      Dot::template add<First, 4 + First / 2, 6>();
      load_matrix<7>(keys + kMatrixRows, kVectorBytes);
      Dot::template add<First + 1, 4 + First / 2, 7>();
    }
  }

 private:
  static constexpr int kStepVectors = kVectors * kMatrixRows;

  static int64_t steps(int64_t width) {
    return ceil_div(width * kItemBytes, kVectorBytes) * Format::kWords;
  }

  static NPU_OPS_INLINE U32 read_items(const char* items, int64_t stride, int64_t count) {
    constexpr int kItems = kVectorBytes / kItemBytes;
    if (stride == kItemBytes && count >= kItems) return load<U32>(items);
    char gathered[kVectorBytes] = {};
    for (int64_t i = 0; i < lesser(count, kItems); ++i)
      std::memcpy(gathered + i * kItemBytes, items + i * stride, kItemBytes);
    return load<U32>(gathered);
  }

  const MatrixScope scope_;
  const int64_t width_, steps_;
  U32* const words_;
};

// Half of the keys are multiplied while the other half is stored and summed.
template <class Tile, Rounding Mode>
__attribute__((noinline)) void sum_matrix_heads(const IndexerShape& shape, const Tile& tile,
                                                const void* packed_query, Prefetcher& prefetcher,
                                                F32* __restrict totals) {
  constexpr int kVectors = Tile::kVectors;
  typename Tile::Dot::Sum dots[kVectors][kMatrixRows];
  F32 sums[kVectors] = {};
  const int64_t group_bytes = Tile::group_bytes(shape.width);
  const char* group = static_cast<const char*>(packed_query);
  const auto sum = [&](int first, int64_t heads) NPU_OPS_INLINE_LAMBDA {
    for (int head = 0; head < heads; ++head) {
      if (head % (2 * kHeadGroup) == 0) prefetcher.advance();
      const F32 weight = splat(load<float>(group + head * sizeof(float)));
      NPU_OPS_UNROLL
      for (int v = first; v < first + 2; ++v)
        sums[v] = fused_multiply_add(weight, rounded<Mode>(activation(dots[v][head])), sums[v]);
    }
  };
  tile.template multiply<0>(group), tile.template multiply<2>(group);
  for (int64_t left = shape.heads; left > 0; left -= kMatrixRows, group += group_bytes) {
    store_matrix<0>(dots[0], kVectorBytes), store_matrix<1>(dots[1], kVectorBytes);
    if (left > kMatrixRows) tile.template multiply<0>(group + group_bytes);
    sum(0, lesser(left, kMatrixRows));
    store_matrix<2>(dots[2], kVectorBytes), store_matrix<3>(dots[3], kVectorBytes);
    if (left > kMatrixRows) tile.template multiply<2>(group + group_bytes);
    sum(2, lesser(left, kMatrixRows));
  }
  NPU_OPS_UNROLL
  for (int v = 0; v < kVectors; ++v) totals[v] = sums[v];
}

template <class Format, Rounding Mode>
constexpr auto kSumHeads<MatrixKeyTile<Format>, Mode> =
    sum_matrix_heads<MatrixKeyTile<Format>, Mode>;

template <class Dot>
int64_t run_matrices_at_limit(int64_t rounds) {
  const MatrixScope scope;
  for (int64_t round = 0; round < rounds; ++round) {
    Dot::template add<0, 4, 6>(), Dot::template add<1, 4, 7>();
    Dot::template add<2, 5, 6>(), Dot::template add<3, 5, 7>();
  }
  return rounds * 4 * kMatrixRows * kMatrixWords * Dot::kProducts;
}

template <class Format>
constexpr Scorer make_matrix_scorer() {
  using Tile = MatrixKeyTile<Format>;
  return {packed_query_bytes<Tile>,
          Tile::bytes,
          Tile::pack_query,
          score<Tile>,
          run_matrices_at_limit<typename Format::Dot>,
          INT64_MAX,
          nullptr};
}

}  // namespace
}  // namespace npu_ops
