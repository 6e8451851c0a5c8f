#include "ops/indexer/prolog.h"

#include <algorithm>
#include <cmath>

#include "core/huge_pages.h"
#include "core/parallel.h"
#include "ops/kv_cache/cache_writers.h"

namespace npu_ops {
namespace {

constexpr int64_t kValuesInL1 = 1 << 12, kValuesPerTask = 1 << 16;

// One task's working memory, and its steps.
class Prolog {
 public:
  Prolog(const Kernels& kernels, const PrologCall& call)
      : kernels_(kernels),
        call_(call),
        heads_(call.query.shape[1]),
        width_(call.query.shape[2]),
        pairs_(call.cos.shape[1]),
        batch_(lesser(heads_, ceil_div(kValuesInL1, width_))),
        converter_(kernels, call.key_cache.dtype, width_, 1, call.power_of_two),
        rows_(room_.reserve(padded_width(batch_ * width_) + kBlockChannels)),
        cos_(2 * pairs_),
        sin_(2 * pairs_) {}

  void write_keys(const std::vector<int64_t>& slots) {
    std::vector<float> weight(width_), bias(width_);
    widen(call_.norm_weight, call_.norm_weight.data, 0, weight.data());
    widen(call_.norm_bias, call_.norm_bias.data, 0, bias.data());
    for (size_t token = 0; token < slots.size(); ++token) {
      if (slots[token] < 0) continue;
      widen(call_.key, call_.key.at(token), 1, rows_);
      normalise(weight.data(), bias.data());
      kernels_.rotate_index_rows(rope_of(token), call_.hadamard, rows_, 1, width_);
      converter_.write(rows_, call_.key_cache, call_.key_scale_cache, slots[token]);
    }
  }

  void write_queries(int64_t token) {
    const Tensor& query = call_.query;
    const Rope rope = rope_of(token);
    const bool one_run = query.stride[1] == width_ * query.stride[2];
    for (int64_t first = 0; first < heads_; first += batch_) {
      const int64_t count = lesser(batch_, heads_ - first);
      if (one_run)
        kernels_.widen(query.at(token, first), query.stride[2], query.dtype, count * width_, rows_);
      for (int64_t i = 0; !one_run && i < count; ++i)
        widen(query, query.at(token, first + i), 2, rows_ + i * width_);
      kernels_.rotate_index_rows(rope, call_.hadamard, rows_, count, width_);
      const float* const scales = converter_.convert(rows_, count, call_.query_out.at(token, first),
                                                     query.at(token, first + count - 1));
      if (scales)
        std::copy_n(scales, count, call_.query_scale.items<float>() + token * heads_ + first);
    }
    float* const weights = call_.weights_out.items<float>() + token * heads_;
    widen(call_.weights, call_.weights.at(token), 1, weights);
    const float factor = 1 / std::sqrt(heads_ * width_);
    for (int64_t head = 0; head < heads_; ++head) weights[head] *= factor;
  }

 private:
  void widen(const Tensor& tensor, const char* row, int axis, float* out) const {
    kernels_.widen(row, tensor.stride[axis], tensor.dtype, tensor.shape[axis], out);
  }

  Rope rope_of(int64_t token) {
    if (pairs_ == 0) return {nullptr, nullptr, 0, 0, false};
    widen(call_.cos, call_.cos.at(token), 1, cos_.data());
    widen(call_.sin, call_.sin.at(token), 1, sin_.data());
    for (int64_t pair = pairs_ - 1; call_.interleaved && pair >= 0; --pair) {
      cos_[2 * pair] = cos_[2 * pair + 1] = cos_[pair];
      sin_[2 * pair] = -(sin_[2 * pair + 1] = sin_[pair]);
    }
    return {cos_.data(), sin_.data(), call_.rope_last ? width_ - 2 * pairs_ : 0, pairs_,
            call_.interleaved};
  }

  void normalise(const float* weight, const float* bias) {
    double sum = 0, squares = 0;
    for (int64_t i = 0; i < width_; ++i) sum += rows_[i];
    const double mean = sum / width_;
    for (int64_t i = 0; i < width_; ++i) squares += (rows_[i] - mean) * (rows_[i] - mean);
    const double factor = 1 / std::sqrt(squares / width_ + call_.eps);
    for (int64_t i = 0; i < width_; ++i)
      rows_[i] = (rows_[i] - mean) * factor * weight[i] + bias[i];
  }

  const Kernels& kernels_;
  const PrologCall& call_;
  const int64_t heads_, width_, pairs_, batch_;
  RowConverter converter_;
  Scratch<float> room_;
  float* const rows_;
  std::vector<float> cos_, sin_;
};

}  // namespace

void indexer_prolog(const Kernels& kernels, const PrologCall& call, int threads) {
  const std::vector<int64_t> slots = checked_slots(call.slots, call.key_cache);
  const int64_t tokens = slots.size();
  const int64_t per_task = ceil_div(kValuesPerTask, call.query.shape[1] * call.query.shape[2]);
  prefer_huge_pages(call.query_out);
  // The first task writes all keys, so that a slot named twice gets one row whole.
  parallel_for(ceil_div(tokens, per_task), threads, [&](int64_t task, int) {
    Prolog prolog(kernels, call);
    if (task == 0) prolog.write_keys(slots);
    for (int64_t token = task * per_task; token < lesser(tokens, (task + 1) * per_task); ++token) {
      prolog.write_queries(token);
    }
  });
}

}  // namespace npu_ops
