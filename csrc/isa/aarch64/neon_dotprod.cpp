// flags: -march=armv8.2-a+dotprod
#include "isa/aarch64/neon.h"

#include "kernels/table.h"

namespace npu_ops {
namespace {

struct Int8Dot : PlainDot<U32> {
  static constexpr int kKeyVectors = 4;
  static constexpr int kProducts = 4;

  template <int Head>
  static NPU_OPS_INLINE void step(U32* sums, const U32* keys, const uint32_t* query) {
    const int8x16_t heads = vreinterpretq_s8_u32(vld1q_u32(query));
    NPU_OPS_UNROLL
    for (int v = 0; v < kKeyVectors; ++v) {
      sums[v] = (U32)vdotq_laneq_s32((int32x4_t)sums[v], (int8x16_t)keys[v], heads, Head);
    }
  }
  static NPU_OPS_INLINE U32 multiply(U32 sum, U32 a, U32 b) {
    return (U32)vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b);
  }
};

}  // namespace

extern constexpr Kernels kNeonDotprod =
    make_kernels(make_scorer<KeyTile<StoredFormat<Int8Dot, 1>>>());

}  // namespace npu_ops
