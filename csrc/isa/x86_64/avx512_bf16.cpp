// flags: -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mavx512bf16 -mfma -mf16c
#include "isa/x86_64/vnni.h"

#include "kernels/table.h"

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

// Every e4m3 value is a bf16 value.
struct Float8AsBFloat16Format {
  using Dot = BFloat16Dot;
  static constexpr int kItemBytes = 1;
  static constexpr int kWords = 2;

  template <bool IsQuery>
  static NPU_OPS_INLINE void expand(U32 stored, U32* words) {
    words[0] = from_high_bytes((U16)stored << 8);
    words[1] = from_high_bytes((U16)stored);
  }

 private:
  static NPU_OPS_INLINE U32 from_high_bytes(U16 codes) {
    // Adding one wraps NaN to 0, beside the subnormals at 1 to 8: the nine codes to look up.
    constexpr U16 kSpecial = {0x7fc0, 0, 0x3b00, 0x3b80, 0x3bc0, 0x3c00, 0x3c20, 0x3c40, 0x3c60};
    const U16 index = ((codes >> 8) + 1) & 0x7f;
    const U16 normal = (index << 4) + ((120 << 7) - (1 << 4));
    const __mmask32 special = _mm512_cmplt_epu16_mask((__m512i)index, _mm512_set1_epi16(9));
    const U16 size = (U16)_mm512_mask_permutexvar_epi16((__m512i)normal, special, (__m512i)index,
                                                        (__m512i)kSpecial);
    return (U32)(size | (codes & 0x8000));
  }
};

}  // namespace

extern const Kernels kAvx512Bf16 =
    make_kernels<Float8AsBFloat16Format, StoredFormat<BFloat16Dot, 2>>(
        make_scorer<KeyTile<VnniFormat>>());

}  // namespace npu_ops
