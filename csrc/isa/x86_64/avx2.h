// Primitives for AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#define NPU_OPS_LANES 8
#include "kernels/common/vector.h"

namespace npu_ops {
namespace {

constexpr int kRegisters = 16;
constexpr bool kFusedIsFast = true;
constexpr int kFloatKeyVectors = 3;

NPU_OPS_INLINE F32 fused_multiply_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
NPU_OPS_INLINE F32 add_product(F32 sum, F32 a, F32 b) { return _mm256_fmadd_ps(a, b, sum); }

template <int Head>
NPU_OPS_INLINE F32 add_product_of_head(F32 sum, F32 key, const uint32_t* query) {
  return add_product(sum, key, (F32)splat(query[Head]));
}

// With NaN, the instruction returns its second operand.
NPU_OPS_INLINE F32 relu(F32 value) { return _mm256_max_ps(_mm256_setzero_ps(), value); }

NPU_OPS_INLINE void split_halves(U32 pairs, F32& low, F32& high) {
  const __m256i lows_first = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
  const __m256i sorted =
      _mm256_permute4x64_epi64(_mm256_shuffle_epi8((__m256i)pairs, lows_first), 0b11011000);
  low = _mm256_cvtph_ps(_mm256_castsi256_si128(sorted));
  high = _mm256_cvtph_ps(_mm256_extracti128_si256(sorted, 1));
}

NPU_OPS_INLINE F32 load_halves(const char* items) { return _mm256_cvtph_ps(load<__m128i>(items)); }

NPU_OPS_INLINE I32 load_bytes(const char* items) {
  return (I32)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(items)));
}

NPU_OPS_INLINE U32 load_shorts(const char* items) {
  return (U32)_mm256_cvtepu16_epi32(load<__m128i>(items));
}

template <int Entries>
NPU_OPS_INLINE F32 look_up(const float* table, U32 index) {
  const F32 low = _mm256_permutevar8x32_ps(load<F32>(table), (__m256i)index);
  if constexpr (Entries == 8) return low;
  const F32 high = _mm256_permutevar8x32_ps(load<F32>(table + 8), (__m256i)index);
  return _mm256_blendv_ps(low, high, (F32)(index << 28));
}

NPU_OPS_INLINE Bytes16 look_up_bytes(Bytes16 table, Bytes16 index) {
  return (Bytes16)_mm_shuffle_epi8((__m128i)table, (__m128i)index);
}

NPU_OPS_INLINE U16 low_halves(U32 first, U32 second) {
  const __m256i mixed = _mm256_packus_epi32((__m256i)(first & 0xffff), (__m256i)(second & 0xffff));
  return (U16)_mm256_permute4x64_epi64(mixed, 0b11011000);
}

NPU_OPS_INLINE int32_t largest_lane(I32 lanes) {
  __m128i four = _mm_max_epi32(_mm256_castsi256_si128((__m256i)lanes),
                               _mm256_extracti128_si256((__m256i)lanes, 1));
  four = _mm_max_epi32(four, _mm_shuffle_epi32(four, 0b01001110));
  return _mm_cvtsi128_si32(_mm_max_epi32(four, _mm_shuffle_epi32(four, 0b10110001)));
}

NPU_OPS_INLINE void load_columns(const char* const* rows, int64_t offset, U32* columns) {
  __m256i pair[4];
  NPU_OPS_UNROLL
  for (int i = 0; i < 4; ++i) {
    pair[i] = _mm256_inserti128_si256(_mm256_castsi128_si256(load<__m128i>(rows[i] + offset)),
                                      load<__m128i>(rows[i + 4] + offset), 1);
  }
  const __m256i low01 = _mm256_unpacklo_epi32(pair[0], pair[1]);
  const __m256i low23 = _mm256_unpacklo_epi32(pair[2], pair[3]);
  const __m256i high01 = _mm256_unpackhi_epi32(pair[0], pair[1]);
  const __m256i high23 = _mm256_unpackhi_epi32(pair[2], pair[3]);
  columns[0] = (U32)_mm256_unpacklo_epi64(low01, low23);
  columns[1] = (U32)_mm256_unpackhi_epi64(low01, low23);
  columns[2] = (U32)_mm256_unpacklo_epi64(high01, high23);
  columns[3] = (U32)_mm256_unpackhi_epi64(high01, high23);
}

NPU_OPS_INLINE U32 madd_words(U32 a, U32 b) {
  return (U32)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}
NPU_OPS_INLINE U16 madd_bytes(U32 unsigned_bytes, U32 signed_bytes) {
  return (U16)_mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes);
}

// For each mask of lanes, the numbers of its set lanes.
struct CompressTable {
  uint8_t lanes[256][8] = {};
  constexpr CompressTable() {
    for (int mask = 0; mask < 256; ++mask) {
      for (int lane = 0, count = 0; lane < 8; ++lane) {
        if (mask >> lane & 1) lanes[mask][count++] = lane;
      }
    }
  }
};
constexpr CompressTable kCompress;

NPU_OPS_INLINE int compress(I32 wanted, I32 a, I32 b, int32_t* a_out, int32_t* b_out) {
  const unsigned mask = _mm256_movemask_ps((__m256)wanted);
  const __m256i order =
      _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(kCompress.lanes[mask])));
  store(a_out, _mm256_permutevar8x32_epi32((__m256i)a, order));
  store(b_out, _mm256_permutevar8x32_epi32((__m256i)b, order));
  return __builtin_popcount(mask);
}

}  // namespace
}  // namespace npu_ops
