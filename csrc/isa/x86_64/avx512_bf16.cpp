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

struct BFloat16Words {
  static constexpr int kItems = 2;

  static NPU_OPS_INLINE F32 add(F32 sum, U32 a, U32 b) { return BFloat16Dot::multiply(sum, a, b); }
  static NPU_OPS_INLINE U32 pack(const float* weights, int64_t stride) {
    const U32 low = load<U32>(weights) + 0x8000, high = load<U32>(weights + stride) + 0x8000;
    return low >> 16 | (high & 0xffff0000);
  }
};

struct BFloat16Writer {
  static constexpr FormatId kFormat = FormatId::kBFloat16;
  static constexpr int kBlockWords = kBlockChannels / 2;

  static NPU_OPS_INLINE void write(const F32* block, float* out) {
    store(out, _mm512_cvtne2ps_pbh(block[1], block[0]));
  }
};

void pair_rows(const float* staged, int64_t count, int64_t width, int64_t stride, float* out,
               int64_t out_stride) {
  const U32 low = (U32)lane_numbers() * 0x10001 + (32 << 16), high = low + 16 * 0x10001;
  for (int64_t row = 0; row < count; row += 2, staged += 2 * stride, out += out_stride) {
    for (int64_t channel = 0; channel < width; channel += kBlockChannels) {
      const auto even = load<__m512i>(staged + channel / 2),
                 odd = load<__m512i>(staged + stride + channel / 2);
      store(out + channel, _mm512_permutex2var_epi16(even, (__m512i)low, odd));
      store(out + channel + kLanes, _mm512_permutex2var_epi16(even, (__m512i)high, odd));
    }
  }
}

constexpr PairKernels kPairs{stage<BFloat16Writer>, pair_rows, attend_wide<BFloat16Words>};

}  // namespace

extern constexpr Kernels kAvx512Bf16 =
    make_kernels<Float8AsBFloat16Format, StoredFormat<BFloat16Dot, 2>>(
        make_scorer<KeyTile<VnniFormat>>(), &kPairs);

}  // namespace npu_ops
