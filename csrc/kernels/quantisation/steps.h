// Walks a run of adjacent items, for quantisation and its inverse.
#pragma once

#include "kernels/common/vector.h"

namespace npu_ops {
namespace {

// One vector of 16-bit lanes.
constexpr int kStepItems = 2 * kLanes;

// Calls step(items, first item, how many count). A last, short step is padded with zeros.
template <int ItemBytes, class Visit>
NPU_OPS_INLINE void for_each_step_of(const char* values, int64_t count, Visit step) {
  int64_t next = 0;
  for (; next + kStepItems <= count; next += kStepItems) {
    step(values + next * ItemBytes, next, kStepItems);
  }
  if (__builtin_expect(next < count, false)) {
    char padded[kStepItems * ItemBytes] = {};
    std::memcpy(padded, values + next * ItemBytes, (count - next) * ItemBytes);
    step(padded, next, count - next);
  }
}

}  // namespace
}  // namespace npu_ops
