#include "ops/indexer/row_scorer.h"

#include "core/parallel.h"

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
    : kernels_(kernels), call_(call), batch_(batch), workers_(threads) {}

void RowScorer::score(int64_t first, const std::vector<float*>& destinations) {
  const std::vector<Task> groups = group_rows(first, first + destinations.size());
  const int64_t query_items = call_.query.shape[2] * call_.query.shape[3];
  int64_t keys = 0;
  double work = 0;
  for (const Task& group : groups) {
    keys += group.end - group.start;
    work += 1.0 * group.rows * (group.end - group.start) * query_items;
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

void RowScorer::run(const Task& task, float* const* destinations, Worker& worker) const {
  const auto run_on = [&](auto& scorer) {
    if (!scorer) scorer.emplace(kernels_, call_, batch_);
    scorer->run(task, destinations);
  };
  call_.format == FormatId::kMxfp4 ? run_on(worker.mxfp4) : run_on(worker.plain);
}

}  // namespace npu_ops
