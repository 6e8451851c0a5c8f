// The instructions of csrc/isa/x86_64/amx.h in plain C++, from the definitions in Intel's manual.
// Unlike the real ones, their loads and stores are visible to ASan.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "simulated_avx512.h"

namespace simulated {

struct Matrices {
  bool configured;
  Words rows[8][16];
};
static thread_local Matrices matrices;

static inline void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "simulated AMX: %s\n", what);
  std::abort();
}

static inline Words* matrix(int index) {
  require(matrices.configured, "a register was used while it was not configured");
  return matrices.rows[index];
}

// Only whole registers are simulated.
static inline void configure_matrices(const void* config) {
  uint8_t whole[64] = {1};
  for (int i = 0; i < 8; ++i) whole[16 + 2 * i] = 64, whole[48 + i] = 16;
  require(std::memcmp(config, whole, sizeof whole) == 0, "an unknown configuration");
  require(!matrices.configured, "the registers were not released");
  matrices = {true, {}};
}

static inline void release_matrices() { matrices.configured = false; }

template <int M>
void zero_matrix() {
  std::memset(matrix(M), 0, sizeof matrices.rows[M]);
}

template <int M>
void load_matrix(const void* rows, int64_t stride) {
  for (int i = 0; i < 16; ++i)
    std::memcpy(matrix(M) + i, static_cast<const char*>(rows) + i * stride, 64);
}

template <int M>
void stream_matrix(const void* rows, int64_t stride) {
  load_matrix<M>(rows, stride);
}

template <int M>
void store_matrix(void* rows, int64_t stride) {
  for (int i = 0; i < 16; ++i)
    std::memcpy(static_cast<char*>(rows) + i * stride, matrix(M) + i, 64);
}

// The products touch only the registers, and would be very slow under the sanitizers.
#define UNSANITIZED __attribute__((noinline, no_sanitize("address", "undefined")))

UNSANITIZED static void add_int8(Words* sums, const Words* a, const Words* b) {
  for (int k = 0; k < 16; ++k) {
    for (int shift = 0; shift < 32; shift += 8) {
      const Integers across = (Integers)(b[k] << shift) >> 24;
      for (int i = 0; i < 16; ++i) sums[i] += (Words)(across * ((int32_t)(a[i][k] << shift) >> 24));
    }
  }
}

#define FLUSHED(bits) ((Floats)(((bits)&0x7f800000) == 0 ? (bits)&0x80000000 : (bits)))

// Even and odd items are summed apart. Subnormal inputs and results are zero.
UNSANITIZED static void add_bfloat16(Words* sums, const Words* a, const Words* b) {
  Floats evens[16], odds[16];
  for (int k = 0; k < 16; ++k) evens[k] = FLUSHED(b[k] << 16), odds[k] = FLUSHED(b[k] & 0xffff0000);
  for (int i = 0; i < 16; ++i) {
    const Floats own_evens = FLUSHED(a[i] << 16), own_odds = FLUSHED(a[i] & 0xffff0000);
    Floats even{}, odd{};
    for (int k = 0; k < 16; ++k) even += own_evens[k] * evens[k], odd += own_odds[k] * odds[k];
    const Words sum = (Words)(FLUSHED(sums[i]) + (even + odd));
    sums[i] = (Words)FLUSHED(sum);
  }
}

#undef FLUSHED
#undef UNSANITIZED

template <int Sum, int A, int B>
void add_int8_product() {
  static_assert(Sum != A && Sum != B && A != B);
  add_int8(matrix(Sum), matrix(A), matrix(B));
}

template <int Sum, int A, int B>
void add_bfloat16_product() {
  static_assert(Sum != A && Sum != B && A != B);
  add_bfloat16(matrix(Sum), matrix(A), matrix(B));
}

}  // namespace simulated

namespace npu_ops {
using simulated::add_bfloat16_product, simulated::add_int8_product;
using simulated::configure_matrices, simulated::release_matrices;
using simulated::load_matrix, simulated::stream_matrix;
using simulated::store_matrix, simulated::zero_matrix;
}  // namespace npu_ops
