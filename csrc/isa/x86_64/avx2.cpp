// flags: -mavx2 -mfma -mf16c -falign-loops=64
// Unaligned, the int8 loop runs up to 4% slower on Zen 3, depending on where it happens to lie.
#include "isa/x86_64/avx2.h"

#include "kernels/table.h"

namespace npu_ops {
namespace {

// vpmaddubsw saturates, so exact int8 needs vpmaddwd. Winograd's identity
//   (q0 + k1) * (q1 + k0) = q0 * k0 + q1 * k1  +  q0 * q1  +  k0 * k1
// trades half of those multiplications for additions, which any vector pipe can take. The last two
// terms are summed once for each head and once for each key.
struct Int8Dot : PlainDot<U32> {
  static constexpr int kKeyVectors = 2;
  static constexpr int kStepWords = 2;
  static constexpr int kUnrolledSteps = 2;
  static constexpr int kProducts = 2;
  static constexpr bool kKeyExcess = true;
  static constexpr bool kQueryExcess = true;

  // Assembly, because compilers reorder these into more live values than there are registers. The
  // sums take 8 and the temporaries 4, so one of the four key vectors is read from memory.
  template <int Head>
  static NPU_OPS_INLINE void step(U32* sums, const U32* keys, const uint32_t* query) {
    U32 q0 = splat(query[Head]), q1 = splat(query[kHeadGroup + Head]), left, right;
    asm("vpaddw %[a1], %[q0], %[left]\n"
        "vpaddw %[a0], %[q1], %[right]\n"
        "vpaddw %[b0], %[q1], %[q1]\n"
        "vpaddw %[b1], %[q0], %[q0]\n"
        "vpmaddwd %[left], %[right], %[left]\n"
        "vpaddd %[left], %[a_sum], %[a_sum]\n"
        "vpmaddwd %[q0], %[q1], %[q0]\n"
        "vpaddd %[q0], %[b_sum], %[b_sum]\n"
        : [a_sum] "+x"(sums[0]), [b_sum] "+x"(sums[1]), [q0] "+x"(q0), [q1] "+x"(q1),
          [left] "=&x"(left), [right] "=&x"(right)
        : [a0] "x"(keys[0]), [b0] "m"(keys[1]), [a1] "x"(keys[2]), [b1] "x"(keys[3]));
  }
  static NPU_OPS_INLINE U32 key_excess(U32 sum, const U32* words) {
    return sum + multiply(words[0], words[1], U32{});
  }
  static NPU_OPS_INLINE U32 query_excess(U32 sum, const U32* words) {
    return key_excess(sum, words);
  }
  static NPU_OPS_INLINE U32 multiply(U32 a, U32 b, U32) {
    return (U32)_mm256_madd_epi16((__m256i)a, (__m256i)b);
  }
};

// One multiplication by (1, 0) widens the even channels, where shifts would take two.
struct Int8Format : Int8AsInt16Format<Int8Dot> {
  template <bool IsQuery>
  static NPU_OPS_INLINE void expand(U32 stored, U32* words) {
    words[0] = (U32)_mm256_maddubs_epi16(_mm256_set1_epi16(1), (__m256i)stored);
    words[1] = (U32)((I16)stored >> 8);
  }
};

}  // namespace

extern const Kernels kAvx2 = make_kernels<Int8Format>();

}  // namespace npu_ops
