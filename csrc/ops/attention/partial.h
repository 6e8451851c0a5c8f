// Attention over some of a query's keys, and how such results join.
#pragma once

#include <vector>

#include "core/numbers.h"
#include "core/scratch.h"
#include "kernels/interface.h"

namespace npu_ops {

struct Partial {
  float peak, total;  // the largest logit, in powers of two, and the weights' sum beside it
  float* sums;        // [padded value width]

  // The natural logarithm of the softmax's denominator.
  float log_sum_exp() const;
  float max_logit() const;
  // Adds a logit that has no value.
  void add_sink(float logit);
  // Writes the attention's output, and overwrites `sums`. With no key the output is zero; with keys
  // whose logits are all -inf it is NaN, as a softmax's is.
  void finish(const Kernels& kernels, bool has_keys, RowFormat values, DType dtype, char* out);
};

// Holds each query's result for each span of its keys, until all are in.
class SpanResults {
 public:
  void reserve(int64_t queries, int64_t spans, int64_t width);
  void keep(int64_t query, int64_t span, const Partial& partial);
  // Once for each query.
  Partial& merged(int64_t query);

 private:
  int64_t spans_ = 0, width_ = 0;
  std::vector<Partial> partials_;
  Scratch<float> room_;
  float* sums_ = nullptr;
};

}  // namespace npu_ops
