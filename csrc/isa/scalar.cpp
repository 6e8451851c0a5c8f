#include "isa/scalar.h"

#include "kernels/table.h"

namespace npu_ops {
namespace {

// A product of two int8 values fits 16 bits, a multiplication that every baseline ISA has.
struct Int8Dot : PlainDot<U32> {
  static constexpr int kKeyVectors = 2;
  static constexpr int kProducts = 2;

  template <int Head>
  static NPU_OPS_INLINE void step(U32* sums, const U32* keys, const uint32_t* query) {
    NPU_OPS_UNROLL
    for (int v = 0; v < kKeyVectors; ++v) {
      const U32 products = (U32)((U16)keys[v] * (U16)splat(query[Head]));
      sums[v] += (U32)((I32)(products << 16) >> 16) + (U32)((I32)products >> 16);
    }
  }
  static NPU_OPS_INLINE U32 multiply(U32 sum, U32 a, U32) { return (U32)((U16)sum * (U16)a); }
};

}  // namespace

extern constexpr Kernels kScalar = make_kernels(make_scorer<KeyTile<Int8AsInt16Format<Int8Dot>>>());

}  // namespace npu_ops
