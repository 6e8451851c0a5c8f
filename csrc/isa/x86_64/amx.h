// AMX's eight matrix registers, each used as 16 rows of 64 bytes.
#pragma once

#include "isa/x86_64/avx512.h"

namespace npu_ops {
namespace {

constexpr int kMatrixRows = 16, kMatrixWords = kMatrixRows * kLanes;

struct alignas(64) MatrixConfig {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

// These are assembly, because GCC 12's intrinsics do not tell it which memory they read.
#if !defined(NPU_OPS_SIMULATED_AMX)
NPU_OPS_INLINE void configure_matrices(const void* config) {
  asm volatile("ldtilecfg (%0)" : : "r"(config) : "memory");
}
NPU_OPS_INLINE void release_matrices() { asm volatile("tilerelease"); }

template <int M>
NPU_OPS_INLINE void zero_matrix() {
  asm volatile("tilezero %%tmm%c0" : : "i"(M));
}
template <int M>
NPU_OPS_INLINE void load_matrix(const void* rows, int64_t stride) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(rows), "r"(stride), "i"(M) : "memory");
}
// For rows that should not displace others from L1.
template <int M>
NPU_OPS_INLINE void stream_matrix(const void* rows, int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" : : "r"(rows), "r"(stride), "i"(M) : "memory");
}
template <int M>
NPU_OPS_INLINE void store_matrix(void* rows, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(rows), "r"(stride), "i"(M) : "memory");
}

// Sum[i][j] += the dot product of the words A[i][k] and B[k][j], summed over k.
template <int Sum, int A, int B>
NPU_OPS_INLINE void add_int8_product() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sum), "i"(A), "i"(B));
}
template <int Sum, int A, int B>
NPU_OPS_INLINE void add_bfloat16_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sum), "i"(A), "i"(B));
}
#endif

// Every kernel configures the registers and releases them, since PyTorch uses them on the same
// threads in shapes of its own.
class MatrixScope {
 public:
  MatrixScope() {
    static constexpr MatrixConfig kConfig;
    configure_matrices(&kConfig);
  }
  MatrixScope(const MatrixScope&) = delete;
  ~MatrixScope() { release_matrices(); }
};

}  // namespace
}  // namespace npu_ops
