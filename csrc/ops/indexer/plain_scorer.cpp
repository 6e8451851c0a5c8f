#include "ops/indexer/plain_scorer.h"

#include "isa/registry.h"

namespace npu_ops {

PlainScorer::PlainScorer(const Kernels& kernels, const IndexerCall& call, const Batch& batch)
    : kernels_(kernels),
      scorer_(scorer_for(kernels, call.format, call.key.shape[3])),
      call_(call),
      batch_(batch),
      shape_{call.query.shape[2], call.query.shape[3], call.ascend_rounding},
      query_bytes_(scorer_.packed_query_bytes(shape_)) {}

void PlainScorer::run(const ScoringTask& task, float* const* destinations) {
  RowInSpan rows[kGroupRows];
  const int seeing = task.list_rows(batch_, pack_queries(task), query_bytes_, destinations, rows);
  scorer_.score(shape_, look_up_keys(task), rows, seeing,
                tile_.reserve(scorer_.tile_bytes(shape_)));
}

const char* PlainScorer::pack_queries(const ScoringTask& task) {
  char* const packed = queries_.reserve(task.rows * query_bytes_);
  if (packed_first_row_ == task.first_row) return packed;
  packed_first_row_ = task.first_row;

  float* const weights = head_factors_.reserve(2 * shape_.heads);
  float* const scales = weights + shape_.heads;
  const Tensor& query = call_.query;
  for (int i = 0; i < task.rows; ++i) {
    const int64_t outer = (task.first_row + i) / query.shape[1];
    const int64_t inner = (task.first_row + i) % query.shape[1];
    const auto read = [&](const Tensor& factors, float* out) {
      if (factors.given()) {
        kernels_.widen(factors.at(outer, inner), factors.stride[2], factors.dtype, shape_.heads,
                       out);
      } else {
        std::fill_n(out, shape_.heads, 1.0f);
      }
    };
    read(call_.weights, weights);
    read(call_.query_scale, scales);
    const QueryRow row{query.at(outer, inner), query.stride[2], query.stride[3], weights, scales};
    scorer_.pack_query(shape_, row, packed + i * query_bytes_);
  }
  return packed;
}

KeySpan PlainScorer::look_up_keys(const ScoringTask& task) {
  const Tensor &key = call_.key, &scale = call_.key_scale;
  const int64_t request = batch_.rows()[task.first_row].request;
  const int64_t count = task.end - task.start;
  const char** const keys = keys_.reserve(count + kTileMultiple);
  float* const scales = key_scales_.reserve(count + kTileMultiple);

  // The scales are asked for on this first walk, so that their cache misses overlap.
  const char** next_key = keys;
  batch_.for_each_run(request, task.start, task.end,
                      [&](int64_t outer, int64_t inner, int64_t run) {
                        const char* const first = key.at(outer, inner);
                        const int64_t stride = key.stride[1];
                        for (int64_t i = 0; i < run; ++i) next_key[i] = first + i * stride;
                        next_key += run;
                        for (int64_t i = 0; scale.given() && i < run; i += 32) {
                          __builtin_prefetch(scale.at(outer, inner + i));
                        }
                      });
  std::fill_n(next_key, kTileMultiple, next_key[-1]);

  float* next_scale = scales;
  if (scale.given()) {
    batch_.for_each_run(
        request, task.start, task.end, [&](int64_t outer, int64_t inner, int64_t run) {
          kernels_.widen(scale.at(outer, inner), scale.stride[1], scale.dtype, run, next_scale);
          next_scale += run;
        });
  }
  std::fill(next_scale, scales + count + kTileMultiple, 1.0f);
  return {keys, scales, count, key.stride[3]};
}

}  // namespace npu_ops
