#include "ops/indexer/row_scorer.h"

#include "core/parallel.h"
#include "isa/registry.h"

namespace npu_ops {
namespace {

constexpr int64_t kLongestSpan = 16 * kTileMultiple;
// Enough tasks that one slow thread does not hold up the rest for long.
constexpr int64_t kTasksPerThread = 8;
// Below this many multiply-adds, waking threads costs more than it saves.
constexpr double kLeastSharedWork = 3e6;

}  // namespace

RowScorer::RowScorer(const Kernels& kernels, const IndexerCall& call, const Batch& batch,
                     int threads)
    : kernels_(kernels),
      scorer_(scorer_for(kernels, call.format == FormatId::kMxfp4 ? FormatId::kInt8 : call.format,
                         call.key.shape[3])),
      call_(call),
      batch_(batch),
      shape_{call.query.shape[2], call.query.shape[3], call.ascend_rounding},
      query_bytes_(scorer_.packed_query_bytes(shape_)),
      workers_(threads) {}

void RowScorer::score(int64_t first, const std::vector<float*>& destinations) {
  const std::vector<Task> groups = group_rows(first, first + destinations.size());
  int64_t keys = 0;
  double work = 0;
  for (const Task& group : groups) {
    keys += group.end - group.start;
    work += 1.0 * group.rows * (group.end - group.start) * shape_.heads * shape_.width;
  }
  const int threads = work < kLeastSharedWork ? 1 : workers_.size();
  const int64_t even_share = threads == 1 ? kLongestSpan : keys / (threads * kTasksPerThread);
  const int64_t span =
      std::clamp<int64_t>(even_share / kTileMultiple * kTileMultiple, kTileMultiple, kLongestSpan);

  std::vector<Task> tasks;
  for (const Task& group : groups) {
    for (int64_t start = group.start; start < group.end; start += span) {
      tasks.push_back({group.first_row, group.rows, start, std::min(start + span, group.end)});
    }
  }
  parallel_for(tasks.size(), threads, [&](int64_t index, int worker) {
    const Task& task = tasks[index];
    run(task, &destinations[task.first_row - first], workers_[worker]);
  });
}

// Only rows whose keys overlap are grouped, so no key is loaded that no row sees.
std::vector<RowScorer::Task> RowScorer::group_rows(int64_t first, int64_t last) const {
  const std::vector<Row>& rows = batch_.rows();
  std::vector<Task> groups;
  for (int64_t index = first; index < last; ++index) {
    const Row& row = rows[index];
    if (row.count() == 0) continue;
    Task* const open = groups.empty() ? nullptr : &groups.back();
    if (open && open->rows < kGroupRows && open->first_row + open->rows == index &&
        rows[open->first_row].request == row.request && row.start < open->end &&
        open->start < row.end) {
      *open = {open->first_row, open->rows + 1, std::min(open->start, row.start),
               std::max(open->end, row.end)};
    } else {
      groups.push_back({index, 1, row.start, row.end});
    }
  }
  return groups;
}

const char* RowScorer::pack_queries(const Task& task, Worker& worker) const {
  char* const packed = worker.queries.reserve(task.rows * query_bytes_);
  if (worker.packed_first_row == task.first_row) return packed;
  worker.packed_first_row = task.first_row;

  float* const weights = worker.head_factors.reserve(2 * shape_.heads);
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

KeySpan RowScorer::look_up_keys(const Task& task, Worker& worker) const {
  const Tensor &key = call_.key, &scale = call_.key_scale;
  const int64_t request = batch_.rows()[task.first_row].request;
  const int64_t count = task.end - task.start;
  const char** const keys = worker.keys.reserve(count + kTileMultiple);
  float* const scales = worker.key_scales.reserve(count + kTileMultiple);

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

void RowScorer::run(const Task& task, float* const* destinations, Worker& worker) const {
  if (call_.format == FormatId::kMxfp4) {
    if (!worker.mxfp4) worker.mxfp4 = std::make_unique<Mxfp4Scorer>(kernels_, call_, batch_);
    return worker.mxfp4->run(task, destinations);
  }
  RowInSpan rows[kGroupRows];
  const int seeing =
      task.list_rows(batch_, pack_queries(task, worker), query_bytes_, destinations, rows);
  scorer_.score(shape_, look_up_keys(task, worker), rows, seeing,
                worker.tile.reserve(scorer_.tile_bytes(shape_)));
}

}  // namespace npu_ops
