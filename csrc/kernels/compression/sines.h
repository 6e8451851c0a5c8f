// The sines and cosines for an entry's rope. The C library's take as long as pooling a narrow row.
#pragma once

#include "kernels/common/vector.h"

namespace npu_ops {
namespace {

typedef double F64 __attribute__((vector_size(2 * kVectorBytes)));

// Up to this size, an angle less its quarter turns is exact to 1e-8 in double precision.
constexpr float kLargestReducedAngle = 0x1p26f;

NPU_OPS_INLINE void store_sines(F32 angles, float* sines, float* cosines) {
  constexpr double kQuarterTurn = 1.5707963267948966, kRounder = 0x1.8p52;
  const F64 wide = __builtin_convertvector(angles, F64);
  const F64 quarters = (wide * (1 / kQuarterTurn) + kRounder) - kRounder;
  const F32 x = __builtin_convertvector(wide - quarters * kQuarterTurn, F32), square = x * x;

  // Taylor's series, which are within 3e-8 for an eighth of a turn.
  F32 sine = splat(1.0f / 362880), cosine = splat(1.0f / 40320);
  constexpr float kSineTerms[] = {-1.0f / 5040, 1.0f / 120, -1.0f / 6, 1};
  constexpr float kCosineTerms[] = {-1.0f / 720, 1.0f / 24, -1.0f / 2, 1};
  NPU_OPS_UNROLL
  for (int i = 0; i < 4; ++i) {
    sine = add_product(splat(kSineTerms[i]), sine, square);
    cosine = add_product(splat(kCosineTerms[i]), cosine, square);
  }
  sine *= x;

  const U32 turns = (U32) __builtin_convertvector(quarters, I32);
  store(sines, (U32)((turns & 1) != 0 ? cosine : sine) ^ (turns & 2) << 30);
  store(cosines, (U32)((turns & 1) != 0 ? sine : cosine) ^ ((turns + 1) & 2) << 30);
}

void sines_and_cosines(float position, const float* frequencies, int64_t count, float* sines,
                       float* cosines) {
  I32 unreduced{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const F32 angles = load<F32>(frequencies + i) * position;
    const I32 small = larger(angles, -angles) <= kLargestReducedAngle;
    store_sines(small ? angles : F32{}, sines + i, cosines + i);
    unreduced |= ~small;
  }
  if (largest_lane(unreduced & 1) == 0) return;
  for (int64_t i = 0; i < count; ++i) {
    sines[i] = __builtin_sinf(frequencies[i] * position);
    cosines[i] = __builtin_cosf(frequencies[i] * position);
  }
}

}  // namespace
}  // namespace npu_ops
