// Primitives for any CPU: no intrinsics, four lanes that the compiler maps to what it has.
#pragma once

#define NPU_OPS_LANES 4
#include "kernels/common/vector.h"

namespace npu_ops {
namespace {

constexpr int kRegisters = 16;
constexpr bool kFusedIsFast = false;
constexpr int kFloatKeyVectors = 2;

NPU_OPS_INLINE F32 fused_multiply_add(F32 a, F32 b, F32 c) {
  for (int lane = 0; lane < kLanes; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
}

// Not fused: without the instruction, that would be a library call for every product.
NPU_OPS_INLINE F32 add_product(F32 sum, F32 a, F32 b) { return sum + a * b; }

template <int Head>
NPU_OPS_INLINE F32 add_product_of_head(F32 sum, F32 key, const uint32_t* query) {
  return add_product(sum, key, (F32)splat(query[Head]));
}

NPU_OPS_INLINE F32 relu(F32 value) { return value < 0.0f ? F32{} : value; }

NPU_OPS_INLINE F32 from_half(U32 half) {
  const U32 size = half & 0x7fff;
  const U32 normal = (size << 13) + (112u << 23);
  const U32 subnormal = (U32)(__builtin_convertvector((I32)size, F32) * 0x1p-24f);
  const U32 finite = size < 0x400 ? subnormal : normal;
  return (F32)((size >= 0x7c00 ? normal | 0x7f800000 : finite) | (half & 0x8000) << 16);
}

NPU_OPS_INLINE void split_halves(U32 pairs, F32& low, F32& high) {
  low = from_half(pairs);
  high = from_half(pairs >> 16);
}

NPU_OPS_INLINE U32 load_shorts(const char* items) {
  const auto item = [&](int lane) { return load<uint16_t>(items + 2 * lane); };
  return U32{item(0), item(1), item(2), item(3)};
}

NPU_OPS_INLINE F32 load_halves(const char* items) { return from_half(load_shorts(items)); }

template <int Entries>
NPU_OPS_INLINE F32 look_up(const float* table, U32 index) {
  index &= Entries - 1;
  return F32{table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
}

NPU_OPS_INLINE I32 load_bytes(const char* items) {
  const auto item = [&](int lane) { return load<int8_t>(items + lane); };
  return I32{item(0), item(1), item(2), item(3)};
}

NPU_OPS_INLINE Bytes16 look_up_bytes(Bytes16 table, Bytes16 index) {
  Bytes16 found{};
  for (int i = 0; i < 16; ++i) found[i] = table[index[i]];
  return found;
}

NPU_OPS_INLINE U16 low_halves(U32 first, U32 second) {
  const U16 a = (U16)first, b = (U16)second;
  return U16{a[0], a[2], a[4], a[6], b[0], b[2], b[4], b[6]};
}

NPU_OPS_INLINE int32_t largest_lane(I32 v) {
  return greater(greater(v[0], v[1]), greater(v[2], v[3]));
}

NPU_OPS_INLINE void load_columns(const char* const* rows, int64_t offset, U32* columns) {
  NPU_OPS_UNROLL
  for (int column = 0; column < 4; ++column) {
    const auto word = [&](int lane) { return load<uint32_t>(rows[lane] + offset + 4 * column); };
    columns[column] = U32{word(0), word(1), word(2), word(3)};
  }
}

NPU_OPS_INLINE int compress(I32 wanted, I32 a, I32 b, int32_t* a_out, int32_t* b_out) {
  int count = 0;
  NPU_OPS_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) {
    a_out[count] = a[lane];
    b_out[count] = b[lane];
    count -= wanted[lane];
  }
  return count;
}

}  // namespace
}  // namespace npu_ops
