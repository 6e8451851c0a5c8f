// flags: -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16 -mfma -mf16c
#include "isa/x86_64/bfloat16.h"
#include "kernels/attention/attend_wide.h"
#include "kernels/indexer/scorer.h"

namespace npu_ops {
namespace {

struct BFloat16Dot : PlainDot<F32> {
  static constexpr int kKeyVectors = 4;
  static constexpr int kProducts = 2;

  template <int Head>
  static NPU_OPS_INLINE void step(F32* sums, const U32* keys, const uint32_t* query) {
    NPU_OPS_UNROLL
    for (int v = 0; v < kKeyVectors; ++v) sums[v] = multiply(sums[v], keys[v], splat(query[Head]));
  }
  static NPU_OPS_INLINE F32 multiply(F32 sum, U32 a, U32 b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
  }
};

struct BFloat16Words {
  static constexpr int kItems = 2;

  static NPU_OPS_INLINE F32 add(F32 sum, U32 a, U32 b) { return BFloat16Dot::multiply(sum, a, b); }
  static NPU_OPS_INLINE U32 pack(const float* weights, int64_t stride) {
    return as_bfloat16_pairs(load<F32>(weights), load<F32>(weights + stride));
  }
};

void pair_rows(const float* staged, int64_t count, int64_t width, int64_t stride, float* out,
               int64_t out_stride) {
  for (int64_t row = 0; row < count; row += 2, staged += 2 * stride, out += out_stride) {
    for (int64_t channel = 0; channel < width; channel += kBlockChannels) {
      interleave_halves(load<U32>(staged + channel / 2), load<U32>(staged + stride + channel / 2),
                        out + channel, out + channel + kLanes);
    }
  }
}

constexpr PairKernels kPairs{stage<BFloat16Writer>, pair_rows, attend_wide<BFloat16Words>};

}  // namespace

extern constexpr Upgrade kAvx512Bf16{{},
                                     make_scorer<KeyTile<Float8AsBFloat16Format<BFloat16Dot>>>(),
                                     make_scorer<KeyTile<StoredFormat<BFloat16Dot, 2>>>(),
                                     &kPairs};

}  // namespace npu_ops
