// The vector passes of top-k. ops/indexer/selector.cpp puts them together.
#pragma once

#include "kernels/common/vector.h"

namespace npu_ops {
namespace {

NPU_OPS_INLINE I32 rank_of(I32 bits) {
  const I32 size = bits & 0x7fffffff;
  const I32 sign = bits >> 31;
  return size > 0x7f800000 ? splat(kLowestRank) : (size ^ sign) - sign;
}

int64_t shortlist(const float* scores, int64_t count, int32_t floor, int64_t k, int32_t* ranks,
                  int32_t* positions) {
  int64_t listed = 0, next = 0;
  I32 position = lane_numbers();
  const auto list = [&](I32 rank, I32 wanted) NPU_OPS_INLINE_LAMBDA {
    listed += compress(wanted, rank, position, ranks + listed, positions + listed);
    position += kLanes;
  };
  for (; next + kLanes <= count && listed < k; next += kLanes) {
    const I32 rank = rank_of(load<I32>(scores + next));
    list(rank, rank >= floor);
  }
  for (; next + kLanes <= count; next += kLanes) {
    const I32 rank = rank_of(load<I32>(scores + next));
    list(rank, rank > floor);
  }
  if (next < count) {
    I32 tail{};
    std::memcpy(&tail, scores + next, 4 * (count - next));
    const I32 rank = rank_of(tail);
    list(rank, (rank >= floor) & (position < static_cast<int32_t>(count)));
  }
  return listed;
}

int64_t count_above(const int32_t* ranks, int64_t count, int32_t bar) {
  constexpr int kChains = 4;
  I32 found[kChains] = {};
  int64_t next = 0, total = 0;
  for (; next + kChains * kLanes <= count; next += kChains * kLanes) {
    NPU_OPS_UNROLL
    for (int i = 0; i < kChains; ++i) found[i] -= load<I32>(ranks + next + i * kLanes) > bar;
  }
  for (; next < count; ++next) total += ranks[next] > bar;
  for (int i = 1; i < kChains; ++i) found[0] += found[i];
  for (int lane = 0; lane < kLanes; ++lane) total += found[0][lane];
  return total;
}

}  // namespace
}  // namespace npu_ops
