// Primitives for AVX-512 (F, BW, DQ and VL).
#pragma once

#if !defined(__clang__)
// GCC 12 warns about the undefined vectors inside its own intrinsics.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#define NPU_OPS_LANES 16
#include "kernels/common/vector.h"

namespace npu_ops {
namespace {

constexpr int kRegisters = 32;
constexpr bool kFusedIsFast = true;
constexpr int kFloatKeyVectors = 3;  // a fourth would fill a 32 KiB L1 at 128 channels

NPU_OPS_INLINE F32 fused_multiply_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
NPU_OPS_INLINE F32 add_product(F32 sum, F32 a, F32 b) { return _mm512_fmadd_ps(a, b, sum); }

template <int Head>
NPU_OPS_INLINE F32 add_product_of_head(F32 sum, F32 key, const uint32_t* query) {
  return add_product(sum, key, (F32)splat(query[Head]));
}

// With NaN, the instruction returns its second operand.
NPU_OPS_INLINE F32 relu(F32 value) { return _mm512_max_ps(_mm512_setzero_ps(), value); }

NPU_OPS_INLINE void split_halves(U32 pairs, F32& low, F32& high) {
  low = _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)pairs));
  high = _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)(pairs >> 16)));
}

NPU_OPS_INLINE F32 load_halves(const char* items) { return _mm512_cvtph_ps(load<__m256i>(items)); }

NPU_OPS_INLINE I32 load_bytes(const char* items) {
  return (I32)_mm512_cvtepi8_epi32(load<__m128i>(items));
}

NPU_OPS_INLINE U32 load_shorts(const char* items) {
  return (U32)_mm512_cvtepu16_epi32(load<__m256i>(items));
}

template <int Entries>
NPU_OPS_INLINE F32 look_up(const float* table, U32 index) {
  return _mm512_permutexvar_ps((__m512i)index, load<F32>(table));
}

NPU_OPS_INLINE Bytes16 look_up_bytes(Bytes16 table, Bytes16 index) {
  return (Bytes16)_mm_shuffle_epi8((__m128i)table, (__m128i)index);
}

NPU_OPS_INLINE U16 low_halves(U32 first, U32 second) {
  const __m512i low = _mm512_castsi256_si512(_mm512_cvtepi32_epi16((__m512i)first));
  return (U16)_mm512_inserti64x4(low, _mm512_cvtepi32_epi16((__m512i)second), 1);
}

NPU_OPS_INLINE int32_t largest_lane(I32 lanes) { return _mm512_reduce_max_epi32((__m512i)lanes); }

NPU_OPS_INLINE void load_columns(const char* const* rows, int64_t offset, U32* columns) {
  __m512i four[4];
  NPU_OPS_UNROLL
  for (int i = 0; i < 4; ++i) {
    four[i] = _mm512_castsi128_si512(load<__m128i>(rows[i] + offset));
    four[i] = _mm512_inserti32x4(four[i], load<__m128i>(rows[i + 4] + offset), 1);
    four[i] = _mm512_inserti32x4(four[i], load<__m128i>(rows[i + 8] + offset), 2);
    four[i] = _mm512_inserti32x4(four[i], load<__m128i>(rows[i + 12] + offset), 3);
  }
  const __m512i low01 = _mm512_unpacklo_epi32(four[0], four[1]);
  const __m512i low23 = _mm512_unpacklo_epi32(four[2], four[3]);
  const __m512i high01 = _mm512_unpackhi_epi32(four[0], four[1]);
  const __m512i high23 = _mm512_unpackhi_epi32(four[2], four[3]);
  columns[0] = (U32)_mm512_unpacklo_epi64(low01, low23);
  columns[1] = (U32)_mm512_unpackhi_epi64(low01, low23);
  columns[2] = (U32)_mm512_unpacklo_epi64(high01, high23);
  columns[3] = (U32)_mm512_unpackhi_epi64(high01, high23);
}

NPU_OPS_INLINE U32 madd_words(U32 a, U32 b) {
  return (U32)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}
NPU_OPS_INLINE U16 madd_bytes(U32 unsigned_bytes, U32 signed_bytes) {
  return (U16)_mm512_maddubs_epi16((__m512i)unsigned_bytes, (__m512i)signed_bytes);
}

// Compresses in registers: the form that stores to memory is microcoded on Zen 4.
NPU_OPS_INLINE int compress(I32 wanted, I32 a, I32 b, int32_t* a_out, int32_t* b_out) {
  const __mmask16 mask = _mm512_movepi32_mask((__m512i)wanted);
  store(a_out, _mm512_mask_compress_epi32((__m512i)a, mask, (__m512i)a));
  store(b_out, _mm512_mask_compress_epi32((__m512i)b, mask, (__m512i)b));
  return __builtin_popcount(mask);
}

}  // namespace
}  // namespace npu_ops
