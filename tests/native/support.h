// Random tensors in allocations of their exact size, so that ASan sees any read past an end.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <random>
#include <vector>

#include "core/tensor.h"
#include "kernels/interface.h"

namespace selftest {

using npu_ops::DType;
using npu_ops::Kernels;
using npu_ops::Tensor;

// Each throws std::runtime_error on a wrong result.
void check_indexer(const Kernels& kernels, const Kernels& portable, uint32_t seed);
void check_float_codes(const Kernels& kernels, bool flushes_bfloat16);
void check_quantise(const Kernels& kernels, const Kernels& portable, uint32_t seed);
void check_every_half(const Kernels& kernels, const Kernels& portable);
void check_cache(const Kernels& kernels, const Kernels& portable, uint32_t seed);
void check_sparse_attention(const Kernels& kernels, uint32_t seed);
void check_writers(const Kernels& kernels, const Kernels& portable, uint32_t seed);
void check_sines(const Kernels& kernels, uint32_t seed);
void check_compress(const Kernels& kernels, uint32_t seed);
void check_compressed_attention(const Kernels& kernels, uint32_t seed);
void check_mxfp4_indexer(const Kernels& kernels, uint32_t seed);
void check_decoder_info(uint32_t seed);
void check_topk(const Kernels& kernels, uint32_t seed);

void require(bool holds, const char* what);

class Random {
 public:
  explicit Random(uint32_t seed) : engine_(seed) {}

  int64_t between(int64_t least, int64_t most) { return least + engine_() % (most - least + 1); }
  bool one_in(int n) { return between(1, n) == 1; }
  uint32_t bits() { return engine_(); }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, choices.size() - 1)];
  }

 private:
  std::mt19937 engine_;
};

// By the format's definition, with no help from the kernels.
double value_at(const char* address, DType dtype);
void set_integer(char* address, DType dtype, int64_t value);

class Owned : public Tensor {
 public:
  enum Layout { kSomeGaps, kContiguous };

  // Filled with random bits.
  Owned(DType dtype, std::initializer_list<int64_t> shape, Random& random,
        Layout layout = kSomeGaps);
  Owned(const Owned&) = delete;

  // Small whole numbers, whose dot products are exact in every format and order. For int8, any.
  void fill_exact(Random& random);
  // Floats of either sign with full mantissas, around 1 in size.
  void fill_factors(Random& random);
  const std::vector<char>& bytes() const { return bytes_; }
  double value(int64_t i, int64_t j = 0, int64_t k = 0, int64_t l = 0) const {
    return value_at(at(i, j, k) + l * stride[3], dtype);
  }

 private:
  std::vector<char> bytes_;
};

// The positions of the best k of scores[first, last), padded with -1.
std::vector<int32_t> best_positions(const float* scores, int64_t first, int64_t last, int64_t k,
                                    bool sorted);

}  // namespace selftest
