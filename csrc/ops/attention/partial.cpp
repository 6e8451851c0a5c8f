#include "ops/attention/partial.h"

#include <algorithm>
#include <cmath>

namespace npu_ops {

float Partial::log_sum_exp() const { return peak / kLog2OfE + std::log(total); }

float Partial::max_logit() const { return total == 0 ? -INFINITY : peak / kLog2OfE; }

void Partial::add_sink(float logit) {
  if (total != 0) total += std::exp2(logit * kLog2OfE - peak);
}

void Partial::finish(const Kernels& kernels, bool has_keys, RowFormat values, DType dtype,
                     char* out) {
  const int64_t width = padded_width(values.width);
  const float share = has_keys ? 1 / total : 0;
  for (int64_t i = 0; i < width; ++i) sums[i] *= share;
  if (is_rotated(values.id)) kernels.attention.rotate(sums, width, true);
  kernels.attention.narrow(sums, values.width, dtype, out);
}

void SpanResults::reserve(int64_t queries, int64_t spans, int64_t width) {
  spans_ = spans;
  width_ = width;
  partials_.resize(queries * spans);
  sums_ = room_.reserve(queries * spans * width);
}

void SpanResults::keep(int64_t query, int64_t span, const Partial& partial) {
  const int64_t index = query * spans_ + span;
  partials_[index] = {partial.peak, partial.total, sums_ + index * width_};
  std::copy_n(partial.sums, width_, sums_ + index * width_);
}

Partial& SpanResults::merged(int64_t query) {
  Partial& joint = partials_[query * spans_];
  for (int64_t span = 1; span < spans_; ++span) {
    const Partial& other = partials_[query * spans_ + span];
    const float peak = std::max(joint.peak, other.peak);
    const float mine = std::exp2(joint.peak - peak), theirs = std::exp2(other.peak - peak);
    for (int64_t i = 0; i < width_; ++i)
      joint.sums[i] = joint.sums[i] * mine + other.sums[i] * theirs;
    joint.total = joint.total * mine + other.total * theirs;
    joint.peak = peak;
  }
  return joint;
}

}  // namespace npu_ops
