#include "ops/indexer/mxfp4_scorer.h"

#include <numeric>

#include "isa/registry.h"

namespace npu_ops {
namespace {

// Keys are expanded this many at a time, so that they stay in the nearest caches.
constexpr int64_t kChunk = kTileMultiple;

}  // namespace

Mxfp4Scorer::Mxfp4Scorer(const Kernels& kernels, const IndexerCall& call, const Batch& batch)
    : kernels_(kernels),
      call_(call),
      batch_(batch),
      shape_{call.query.shape[2], 2 * call.query.shape[3], false},
      int8_{scorer_for(kernels, FormatId::kInt8, shape_.width), 1},
      floats_{scorer_for(kernels, FormatId::kFloat32, shape_.width), sizeof(float)} {}

void Mxfp4Scorer::run(const ScoringTask& task, float* const* destinations) {
  inexact_keys_.clear();
  pack_queries(task, int8_);
  for (int64_t start = task.start; start < task.end; start += kChunk)
    score_as_int8({task.first_row, task.rows, start, lesser(start + kChunk, task.end)},
                  destinations);

  // An exact query keeps its int8 scores, so that no row's result depends on its neighbours.
  const auto rescore = [&](bool exact) {
    float* chosen[kGroupRows];
    for (int i = 0; i < task.rows; ++i) chosen[i] = exact_[i] == exact ? destinations[i] : nullptr;
    const int64_t count = inexact_keys_.size();
    for (int64_t first = 0; first < count; first += kChunk)
      score_as_floats(task, &inexact_keys_[first], lesser(kChunk, count - first), chosen);
  };
  rescore(true);
  if (std::count(exact_, exact_ + task.rows, false) == 0) return;
  inexact_keys_.resize(task.end - task.start);
  std::iota(inexact_keys_.begin(), inexact_keys_.end(), task.start);
  rescore(false);
}

void Mxfp4Scorer::pack_queries(const ScoringTask& task, Operands& operands) {
  if (operands.packed_first_row == task.first_row) return;
  operands.packed_first_row = task.first_row;
  const Tensor &query = call_.query, &scales = call_.query_scale, &weights = call_.weights;
  const int64_t heads = shape_.heads, bytes = operands.scorer.packed_query_bytes(shape_);
  char* const packed = operands.queries.reserve(task.rows * bytes);
  float* const widened = head_room_.reserve(heads * (2 + shape_.width));
  float *const factors = widened + heads, *const values = factors + heads;
  for (int i = 0; i < task.rows; ++i) {
    const int64_t outer = (task.first_row + i) / query.shape[1];
    const int64_t inner = (task.first_row + i) % query.shape[1];
    const Mxfp4Rows rows{
        query.at(outer, inner), scales.at(outer, inner), query.stride[2], query.stride[3],
        scales.stride[2],       scales.stride[3],        heads,           scales.shape[3]};
    if (&operands == &int8_) {
      exact_[i] = kernels_.mxfp4.to_int8(rows, reinterpret_cast<char*>(values), factors) == 0;
    } else {
      kernels_.mxfp4.to_float(rows, values);
      std::fill_n(factors, heads, 1.0f);
    }
    kernels_.widen(weights.at(outer, inner), weights.stride[2], weights.dtype, heads, widened);
    const QueryRow row{reinterpret_cast<const char*>(values), shape_.width * operands.item_bytes,
                       operands.item_bytes, widened, factors};
    operands.scorer.pack_query(shape_, row, packed + i * bytes);
  }
}

void Mxfp4Scorer::score_chunk(Operands& operands, int64_t count, const RowInSpan* rows,
                              int row_count) {
  const char* keys[kChunk + kTileMultiple];
  const char* const first = operands.keys.reserve(0);
  for (int64_t i = 0; i < count; ++i) keys[i] = first + i * shape_.width * operands.item_bytes;
  std::fill_n(keys + count, kTileMultiple, first);
  operands.scorer.score(shape_, {keys, factors_, count, operands.item_bytes}, rows, row_count,
                        operands.tile.reserve(operands.scorer.tile_bytes(shape_)));
}

void Mxfp4Scorer::score_as_int8(const ScoringTask& chunk, float* const* destinations) {
  char* const keys = int8_.keys.reserve(kChunk * shape_.width);
  int64_t count = 0, inexact = 0;
  batch_.for_each_run(batch_.rows()[chunk.first_row].request, chunk.start, chunk.end,
                      [&](int64_t outer, int64_t inner, int64_t run) {
                        inexact +=
                            kernels_.mxfp4.to_int8(keys_at(outer, inner, run),
                                                   keys + count * shape_.width, factors_ + count);
                        count += run;
                      });
  for (int64_t i = 0; inexact && i < count; ++i) {
    if (factors_[i] == 0) inexact_keys_.push_back(chunk.start + i);
  }
  RowInSpan rows[kGroupRows];
  const int seeing = chunk.list_rows(batch_, int8_.queries.reserve(0),
                                     int8_.scorer.packed_query_bytes(shape_), destinations, rows);
  score_chunk(int8_, count, rows, seeing);
}

// A row whose destination is null is left out.
void Mxfp4Scorer::score_as_floats(const ScoringTask& task, const int64_t* positions, int64_t count,
                                  float* const* destinations) {
  pack_queries(task, floats_);
  auto* const keys = reinterpret_cast<float*>(floats_.keys.reserve(4 * kChunk * shape_.width));
  for (int64_t i = 0; i < count; ++i) {
    const Batch::Slot slot = batch_.locate(batch_.rows()[task.first_row].request, positions[i]);
    kernels_.mxfp4.to_float(keys_at(slot.outer, slot.inner, 1), keys + i * shape_.width);
  }
  std::fill_n(factors_, count, 1.0f);
  const int64_t bytes = floats_.scorer.packed_query_bytes(shape_);
  for (int i = 0; i < task.rows; ++i) {
    if (!destinations[i]) continue;
    float scores[kChunk];
    const RowInSpan whole{floats_.queries.reserve(0) + i * bytes, 0, count, scores};
    score_chunk(floats_, count, &whole, 1);
    const Row& row = batch_.rows()[task.first_row + i];
    for (int64_t key = 0; key < count; ++key) {
      if (positions[key] >= row.start && positions[key] < row.end)
        destinations[i][positions[key] - row.start] = scores[key];
    }
  }
}

Mxfp4Rows Mxfp4Scorer::keys_at(int64_t outer, int64_t inner, int64_t count) const {
  const Tensor &key = call_.key, &scales = call_.key_scale;
  return {key.at(outer, inner), scales.at(outer, inner), key.stride[1], key.stride[3],
          scales.stride[1],     scales.stride[3],        count,         scales.shape[3]};
}

}  // namespace npu_ops
