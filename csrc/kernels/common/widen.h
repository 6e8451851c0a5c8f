// Reads strided floats of any width as fp32.
#pragma once

#include "kernels/common/vector.h"

namespace npu_ops {
namespace {

NPU_OPS_INLINE float from_e8m0(uint8_t exponent) {
  // The least is subnormal, and the greatest is NaN.
  const uint32_t bits = exponent << 23 | (exponent == 0 || exponent == 255) << 22;
  return load<float>(&bits);
}

// `convert` reads kLanes adjacent items.
template <int ItemBytes, class Convert>
NPU_OPS_INLINE void widen_with(const char* source, int64_t stride, int64_t count, float* out,
                               Convert convert) {
  int64_t next = 0;
  if (stride == ItemBytes) {
    for (; next + kLanes <= count; next += kLanes) {
      store(out + next, convert(source + next * ItemBytes));
    }
  }
  for (; next < count; next += kLanes) {
    const int64_t items = lesser(kLanes, count - next);
    char gathered[kLanes * ItemBytes] = {};
    for (int64_t i = 0; i < items; ++i) {
      std::memcpy(gathered + i * ItemBytes, source + (next + i) * stride, ItemBytes);
    }
    const F32 values = convert(gathered);
    if (items == kLanes) {
      store(out + next, values);
    } else {
      std::memcpy(out + next, &values, 4 * items);
    }
  }
}

void widen(const char* source, int64_t stride, DType dtype, int64_t count, float* out) {
  typedef double Wide __attribute__((vector_size(8 * kLanes)));
  switch (dtype) {
    case DType::kFloat16:
      return widen_with<2>(source, stride, count, out,
                           [](const char* items) { return load_halves(items); });
    case DType::kBFloat16:
      return widen_with<2>(source, stride, count, out,
                           [](const char* items) { return (F32)(load_shorts(items) << 16); });
    case DType::kE8M0:
      for (int64_t i = 0; i < count; ++i) out[i] = from_e8m0(source[i * stride]);
      return;
    case DType::kFloat64:
      return widen_with<8>(source, stride, count, out, [](const char* items) {
        Wide values;
        std::memcpy(&values, items, sizeof values);
        return __builtin_convertvector(values, F32);
      });
    default:
      return widen_with<4>(source, stride, count, out,
                           [](const char* items) { return load<F32>(items); });
  }
}

}  // namespace
}  // namespace npu_ops
