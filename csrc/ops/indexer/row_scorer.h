// Scores rows of a batch: splits them into tasks, looks up pages and feeds the ISA's inner loop.
#pragma once

#include <vector>

#include "core/scratch.h"
#include "ops/indexer/indexer.h"

namespace npu_ops {

class RowScorer {
 public:
  // Neighbouring rows of one request share each key load, up to this many.
  static constexpr int kGroupRows = 8;

  RowScorer(const Kernels& kernels, const IndexerCall& call, const Batch& batch, int threads);

  // Scores the rows from `first` on, one for each destination: a row's visible keys, in order.
  void score(int64_t first, const std::vector<float*>& destinations);

 private:
  // Rows [first_row, first_row + rows) against their request's keys [start, end).
  struct Task {
    int64_t first_row;
    int rows;
    int64_t start, end;
  };

  struct alignas(64) Worker {
    Scratch<char> queries, tile;
    Scratch<const char*> keys;
    Scratch<float> key_scales, head_factors;
    int64_t packed_first_row = -1;
  };

  std::vector<Task> group_rows(int64_t first, int64_t last) const;
  const char* pack_queries(const Task& task, Worker& worker) const;
  KeySpan look_up_keys(const Task& task, Worker& worker) const;
  void run(const Task& task, float* const* destinations, Worker& worker) const;

  const Kernels& kernels_;
  const Scorer& scorer_;
  const IndexerCall& call_;
  const Batch& batch_;
  const IndexerShape shape_;
  const int64_t query_bytes_;
  std::vector<Worker> workers_;
};

}  // namespace npu_ops
