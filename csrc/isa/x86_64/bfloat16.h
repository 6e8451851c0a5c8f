// Brings keys, values and weights into pairs of bfloat16, for AVX-512 BF16 and for AMX.
#pragma once

#include "isa/x86_64/avx512.h"
#include "kernels/attention/stage.h"

namespace npu_ops {
namespace {

// Every e4m3 value is a bf16 value.
template <class DotType>
struct Float8AsBFloat16Format {
  using Dot = DotType;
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
    const U16 normal = (index << 4) + uint16_t{(120 << 7) - (1 << 4)};
    const __mmask32 special = _mm512_cmplt_epu16_mask((__m512i)index, _mm512_set1_epi16(9));
    const U16 size = (U16)_mm512_mask_permutexvar_epi16((__m512i)normal, special, (__m512i)index,
                                                        (__m512i)kSpecial);
    return (U32)(size | (codes & 0x8000));
  }
};

struct BFloat16Writer {
  static constexpr FormatId kFormat = FormatId::kBFloat16;
  static constexpr int kBlockWords = kBlockChannels / 2;

  static NPU_OPS_INLINE void write(const F32* block, float* out) {
    store(out, _mm512_cvtne2ps_pbh(block[1], block[0]));
  }
};

NPU_OPS_INLINE U32 as_bfloat16_pairs(F32 low, F32 high) {
  return ((U32)low + 0x8000) >> 16 | (((U32)high + 0x8000) & 0xffff0000);
}

// Pairs each of a row's 32 channels with the next row's, and stores 16 pairs at each address.
NPU_OPS_INLINE void interleave_halves(U32 even, U32 odd, float* first, float* second) {
  const U32 low = (U32)lane_numbers() * 0x10001 + (32 << 16), high = low + 16 * 0x10001;
  store(first, _mm512_permutex2var_epi16((__m512i)even, (__m512i)low, (__m512i)odd));
  store(second, _mm512_permutex2var_epi16((__m512i)even, (__m512i)high, (__m512i)odd));
}

}  // namespace
}  // namespace npu_ops
