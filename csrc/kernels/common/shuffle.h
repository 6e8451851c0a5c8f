// Moves between the lanes of a vector.
#pragma once

#include "kernels/common/vector.h"

#define NPU_OPS_4_LANES(f, i) f(i), f(i + 1), f(i + 2), f(i + 3)
#if NPU_OPS_LANES == 4
#define NPU_OPS_EACH_LANE(f) NPU_OPS_4_LANES(f, 0)
#elif NPU_OPS_LANES == 8
#define NPU_OPS_EACH_LANE(f) NPU_OPS_4_LANES(f, 0), NPU_OPS_4_LANES(f, 4)
#else
#define NPU_OPS_EACH_LANE(f) \
  NPU_OPS_4_LANES(f, 0), NPU_OPS_4_LANES(f, 4), NPU_OPS_4_LANES(f, 8), NPU_OPS_4_LANES(f, 12)
#endif

namespace npu_ops {
namespace {

// Lane i takes lane From(i) of a and b, laid end to end.
template <int From(int)>
NPU_OPS_INLINE F32 shuffle(F32 a, F32 b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, NPU_OPS_EACH_LANE(From));
#else
  return __builtin_shuffle(a, b, I32{NPU_OPS_EACH_LANE(From)});
#endif
}

// Two lanes are partners if their numbers differ by the bit Gap.
template <int Gap>
struct Partners {
  static constexpr int other(int i) { return i ^ Gap; }
  static constexpr int lower(int i) { return i & Gap ? kLanes + (i ^ Gap) : i; }
  static constexpr int upper(int i) { return i & Gap ? kLanes + i : i ^ Gap; }

  static NPU_OPS_INLINE F32 swap(F32 a) { return shuffle<other>(a, a); }
  // The lower partner takes the pair's sum in a, and the upper one its sum in b.
  static NPU_OPS_INLINE F32 add(F32 a, F32 b) {
    return shuffle<lower>(a, b) + shuffle<upper>(a, b);
  }
};

// Lane i is the sum of all lanes of vectors[i].
template <int Count = kLanes>
NPU_OPS_INLINE F32 sum_each(const F32* vectors) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    return Partners<Count / 2>::add(sum_each<Count / 2>(vectors),
                                    sum_each<Count / 2>(vectors + Count / 2));
  }
}

// Each lane takes the sum of those a multiple of Period away.
template <int Period>
NPU_OPS_INLINE F32 spread_sum(F32 lanes) {
  if constexpr (Period >= kLanes) {
    return lanes;
  } else {
    return spread_sum<2 * Period>(lanes + Partners<Period>::swap(lanes));
  }
}

// Each lane takes the largest of those a multiple of Period away.
template <int Period>
NPU_OPS_INLINE F32 spread_largest(F32 lanes) {
  if constexpr (Period >= kLanes) {
    return lanes;
  } else {
    return spread_largest<2 * Period>(larger(lanes, Partners<Period>::swap(lanes)));
  }
}

// The Hadamard transform's steps within a vector: (p, q) becomes (p + q, p - q), by rising gap.
template <int Gap = 1>
NPU_OPS_INLINE F32 butterflies_within(F32 lanes) {
  if constexpr (Gap >= kLanes) {
    return lanes;
  } else {
    const F32 signs = (lane_numbers() & Gap) != 0 ? splat(-1.0f) : splat(1.0f);
    return butterflies_within<2 * Gap>(add_product(Partners<Gap>::swap(lanes), lanes, signs));
  }
}

// The same steps between whole vectors. Count is a power of two.
template <int Count>
NPU_OPS_INLINE void butterflies_between(F32* vectors) {
  if constexpr (Count > 1) {
    butterflies_between<Count / 2>(vectors);
    butterflies_between<Count / 2>(vectors + Count / 2);
    NPU_OPS_UNROLL
    for (int i = 0; i < Count / 2; ++i) {
      const F32 p = vectors[i], q = vectors[i + Count / 2];
      vectors[i] = p + q;
      vectors[i + Count / 2] = p - q;
    }
  }
}

}  // namespace
}  // namespace npu_ops
