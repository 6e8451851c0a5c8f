// Primitives for NEON.
#pragma once

#include <arm_neon.h>

#define NPU_OPS_LANES 4
#include "kernels/common/vector.h"

namespace npu_ops {
namespace {

constexpr int kRegisters = 32;
constexpr bool kFusedIsFast = true;
constexpr int kFloatKeyVectors = 4;

NPU_OPS_INLINE F32 fused_multiply_add(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
NPU_OPS_INLINE F32 add_product(F32 sum, F32 a, F32 b) { return vfmaq_f32(sum, a, b); }

// One load serves the four heads of a group.
template <int Head>
NPU_OPS_INLINE F32 add_product_of_head(F32 sum, F32 key, const uint32_t* query) {
  return vfmaq_laneq_f32(sum, key, vreinterpretq_f32_u32(vld1q_u32(query)), Head);
}

NPU_OPS_INLINE F32 relu(F32 value) { return vmaxq_f32(value, vdupq_n_f32(0.0f)); }

NPU_OPS_INLINE void split_halves(U32 pairs, F32& low, F32& high) {
  low = vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(pairs)));
  high = vcvt_f32_f16(vreinterpret_f16_u16(vshrn_n_u32(pairs, 16)));
}

NPU_OPS_INLINE F32 load_halves(const char* items) { return vcvt_f32_f16(load<float16x4_t>(items)); }

NPU_OPS_INLINE I32 load_bytes(const char* items) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(items)))));
}

NPU_OPS_INLINE U32 load_shorts(const char* items) { return vmovl_u16(load<uint16x4_t>(items)); }

template <int Entries>
NPU_OPS_INLINE F32 look_up(const float* table, U32 index) {
  const uint8x16_t bytes = (uint8x16_t)((index & (Entries - 1)) * 0x04040404 + 0x03020100);
  if constexpr (Entries == 8) return (F32)vqtbl2q_u8(load<uint8x16x2_t>(table), bytes);
  return (F32)vqtbl4q_u8(load<uint8x16x4_t>(table), bytes);
}

NPU_OPS_INLINE Bytes16 look_up_bytes(Bytes16 table, Bytes16 index) {
  return (Bytes16)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)index);
}

NPU_OPS_INLINE U16 low_halves(U32 first, U32 second) { return vuzp1q_u16((U16)first, (U16)second); }

NPU_OPS_INLINE int32_t largest_lane(I32 lanes) { return vmaxvq_s32(lanes); }

NPU_OPS_INLINE void load_columns(const char* const* rows, int64_t offset, U32* columns) {
  uint32x4_t row[4];
  NPU_OPS_UNROLL
  for (int i = 0; i < 4; ++i) row[i] = load<uint32x4_t>(rows[i] + offset);
  const uint64x2_t low01 = vreinterpretq_u64_u32(vzip1q_u32(row[0], row[1]));
  const uint64x2_t low23 = vreinterpretq_u64_u32(vzip1q_u32(row[2], row[3]));
  const uint64x2_t high01 = vreinterpretq_u64_u32(vzip2q_u32(row[0], row[1]));
  const uint64x2_t high23 = vreinterpretq_u64_u32(vzip2q_u32(row[2], row[3]));
  columns[0] = vreinterpretq_u32_u64(vzip1q_u64(low01, low23));
  columns[1] = vreinterpretq_u32_u64(vzip2q_u64(low01, low23));
  columns[2] = vreinterpretq_u32_u64(vzip1q_u64(high01, high23));
  columns[3] = vreinterpretq_u32_u64(vzip2q_u64(high01, high23));
}

// For each mask of lanes, the bytes of its set lanes.
struct CompressTable {
  uint8_t bytes[16][16] = {};
  uint8_t count[16] = {};
  constexpr CompressTable() {
    for (int mask = 0; mask < 16; ++mask) {
      int used = 0;
      for (int byte = 0; byte < 16; ++byte) {
        if (mask >> (byte / 4) & 1) bytes[mask][used++] = byte;
      }
      count[mask] = used / 4;
    }
  }
};
constexpr CompressTable kCompress;

NPU_OPS_INLINE int compress(I32 wanted, I32 a, I32 b, int32_t* a_out, int32_t* b_out) {
  const int mask = vaddvq_s32(wanted & I32{1, 2, 4, 8});
  const uint8x16_t order = vld1q_u8(kCompress.bytes[mask]);
  store(a_out, vqtbl1q_u8(vreinterpretq_u8_s32(a), order));
  store(b_out, vqtbl1q_u8(vreinterpretq_u8_s32(b), order));
  return kCompress.count[mask];
}

}  // namespace
}  // namespace npu_ops
