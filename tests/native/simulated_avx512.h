// Runs the AVX-512 sources on an AVX2 machine: QEMU has no AVX-512, so SIMDe stands in for the
// intrinsics. This checks our use of them, but not the code that a compiler makes of them.
#pragma once

#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include <algorithm>
#include <cmath>

// What SIMDe 0.7 lacks or computes otherwise, from the definitions in Intel's manual.
namespace simulated {

typedef float Floats __attribute__((vector_size(64)));
typedef int32_t Integers __attribute__((vector_size(64)));
typedef uint32_t Words __attribute__((vector_size(64)));
typedef uint16_t Halves __attribute__((vector_size(64)));
typedef uint16_t NarrowHalves __attribute__((vector_size(32)));

static inline __m512 cvtph_ps(__m256i halves) {
  Floats values;
  for (int i = 0; i < 16; ++i) values[i] = _cvtsh_ss(((NarrowHalves)halves)[i]);
  return values;
}

static inline __m256i cvtepi32_epi16(__m512i words) {
  return (__m256i) __builtin_convertvector((Words)words, NarrowHalves);
}

static inline __m512i cvtepi8_epi32(__m128i bytes) {
  typedef int8_t Bytes __attribute__((vector_size(16)));
  return (__m512i) __builtin_convertvector((Bytes)bytes, Integers);
}

static inline __m512i cvtepu16_epi32(__m256i halves) {
  return (__m512i) __builtin_convertvector((NarrowHalves)halves, Words);
}

static inline int32_t reduce_max_epi32(__m512i lanes) {
  int32_t largest = INT32_MIN;
  for (int i = 0; i < 16; ++i) largest = std::max(largest, ((Integers)lanes)[i]);
  return largest;
}

static inline __m512 fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}

static inline __mmask32 cmplt_epu16_mask(__m512i a, __m512i b) {
  __mmask32 mask = 0;
  for (int i = 0; i < 32; ++i) mask |= uint32_t{((Halves)a)[i] < ((Halves)b)[i]} << i;
  return mask;
}

// The odd item first; subnormal inputs read as zero.
template <class Pairs>
static inline __m512 dpbf16_ps(__m512 sum, Pairs a, Pairs b) {
  const auto high = [](Words bits) {
    return (Floats)((bits & 0x7f800000) == 0 ? bits & 0x80000000 : bits & 0xffff0000);
  };
  sum = fmadd_ps(high((Words)a), high((Words)b), sum);
  return fmadd_ps(high((Words)a << 16), high((Words)b << 16), sum);
}

// The second operand first. Subnormals become zero.
static inline Halves cvtne2ps_pbh(__m512 high, __m512 low) {
  Halves halves;
  for (int i = 0; i < 32; ++i) {
    const uint32_t bits = ((Words)(i < 16 ? low : high))[i % 16], size = bits & 0x7fffffff;
    const uint32_t rounded = size > 0x7f800000 ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
    halves[i] = (size < 0x800000 ? bits & 0x80000000 : rounded) >> 16;
  }
  return halves;
}

}  // namespace simulated

#undef _mm512_madd_epi16
#undef _mm512_cvtph_ps
#undef _mm512_cvtepi32_epi16
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_reduce_max_epi32
#undef _mm512_fmadd_ps
#undef _mm512_cmplt_epu16_mask
#undef _mm512_dpbf16_ps
#undef _mm512_cvtne2ps_pbh
#define _mm512_cvtne2ps_pbh simulated::cvtne2ps_pbh
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_cvtph_ps simulated::cvtph_ps
#define _mm512_cvtepi32_epi16 simulated::cvtepi32_epi16
#define _mm512_cvtepi8_epi32 simulated::cvtepi8_epi32
#define _mm512_cvtepu16_epi32 simulated::cvtepu16_epi32
#define _mm512_reduce_max_epi32 simulated::reduce_max_epi32
#define _mm512_fmadd_ps simulated::fmadd_ps
#define _mm512_cmplt_epu16_mask simulated::cmplt_epu16_mask
#define _mm512_dpbf16_ps simulated::dpbf16_ps
