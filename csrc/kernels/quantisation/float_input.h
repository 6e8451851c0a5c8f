// How quantisation's two passes read bfloat16, float16 and float32.
#pragma once

#include "formats/minifloat.h"
#include "kernels/quantisation/steps.h"

namespace npu_ops {
namespace {

// The usual block's width, for which the loops are unrolled.
constexpr int kUsualItems = 128, kUsualSteps = kUsualItems / kStepItems;

struct Step {
  F32 a, b;   // in the Input's own order
  U16 signs;  // in the items' order, as top bits
};

// An Input reads one step. Without their signs, floats order as their bits do.
//   Bits, kInfinity        integer lanes as wide as an item, and the least value that is not finite
//   peak(bits)             the largest lane, as a float
//   load<Sizes>(items)     the values, or their sizes
//   merge(a, b)            the low halves of two vectors, in the items' order
template <bool IsBFloat16>
struct HalfInput {
  using Bits = I16;
  static constexpr int kItemBytes = 2;
  static constexpr int16_t kSizeMask = 0x7fff, kInfinity = IsBFloat16 ? 0x7f80 : 0x7c00;

  static NPU_OPS_INLINE float peak(I16 sizes) {
    const uint32_t half = largest_lane(larger((I32)sizes, (I32)((U32)sizes << 16))) >> 16;
    return IsBFloat16 ? ((F32)splat(half << 16))[0] : from_low_halves(splat(half))[0];
  }
  template <bool Sizes>
  static NPU_OPS_INLINE Step load(const char* items) {
    const U32 stored = npu_ops::load<U32>(items), pairs = Sizes ? stored & 0x7fff7fff : stored;
    Step step{(F32)(pairs << 16), (F32)(pairs & 0xffff0000), (U16)stored};
    if constexpr (!IsBFloat16) split_halves(pairs, step.a, step.b);
    return step;
  }
  static NPU_OPS_INLINE U16 merge(U32 even, U32 odd) { return (U16)((even & 0xffff) | odd << 16); }
};

struct FloatInput {
  using Bits = I32;
  static constexpr int kItemBytes = 4;
  static constexpr int32_t kSizeMask = 0x7fffffff, kInfinity = 0x7f800000;

  static NPU_OPS_INLINE float peak(I32 sizes) { return ((F32)splat(largest_lane(sizes)))[0]; }
  template <bool Sizes>
  static NPU_OPS_INLINE Step load(const char* items) {
    const U32 a = npu_ops::load<U32>(items), b = npu_ops::load<U32>(items + kVectorBytes);
    constexpr uint32_t kKept = Sizes ? kSizeMask : ~0u;
    return {(F32)(a & kKept), (F32)(b & kKept), merge(a >> 16, b >> 16)};
  }
  static NPU_OPS_INLINE U16 merge(U32 first, U32 second) { return low_halves(first, second); }
};

template <class Visit>
NPU_OPS_INLINE void with_input(DType dtype, Visit visit) {
  if (dtype == DType::kBFloat16) return visit(HalfInput<true>{});
  if (dtype == DType::kFloat16) return visit(HalfInput<false>{});
  return visit(FloatInput{});
}

}  // namespace
}  // namespace npu_ops
