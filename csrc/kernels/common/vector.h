// Vector types and the operations that need no intrinsic. Define NPU_OPS_LANES first.
//
// Everything in kernels/ and in the per-ISA headers has internal linkage and uses no standard
// template: the linker could otherwise pick an AVX-512 copy of a shared function for every caller.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/numbers.h"
#include "kernels/interface.h"

#define NPU_OPS_INLINE inline __attribute__((always_inline))
#define NPU_OPS_INLINE_LAMBDA __attribute__((always_inline))
#define NPU_OPS_UNROLL _Pragma("GCC unroll 32")

namespace npu_ops {
namespace {

constexpr int kLanes = NPU_OPS_LANES;
constexpr int kVectorBytes = 4 * kLanes;
static_assert(kLanes <= kMaxLanes);

typedef float F32 __attribute__((vector_size(kVectorBytes)));
typedef int32_t I32 __attribute__((vector_size(kVectorBytes)));
typedef uint32_t U32 __attribute__((vector_size(kVectorBytes)));
typedef int16_t I16 __attribute__((vector_size(kVectorBytes)));
typedef uint16_t U16 __attribute__((vector_size(kVectorBytes)));
typedef int8_t I8 __attribute__((vector_size(kVectorBytes)));
typedef uint8_t U8 __attribute__((vector_size(kVectorBytes)));
typedef uint8_t Bytes16 __attribute__((vector_size(16)));

template <class T>
NPU_OPS_INLINE T load(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
NPU_OPS_INLINE void store(void* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

NPU_OPS_INLINE U32 splat(uint32_t value) { return U32{} + value; }
NPU_OPS_INLINE I32 splat(int32_t value) { return I32{} + value; }
NPU_OPS_INLINE F32 splat(float value) { return value - F32{}; }  // x - 0 is x, even for -0.0

NPU_OPS_INLINE I32 lane_numbers() {
  I32 numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

template <class Vector>
NPU_OPS_INLINE Vector larger(Vector a, Vector b) {
  return a > b ? a : b;
}

}  // namespace
}  // namespace npu_ops
