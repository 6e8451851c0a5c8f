// Scores rows of a batch: splits them into tasks, and gives each to a thread's scorer.
#pragma once

#include <optional>
#include <vector>

#include "ops/indexer/mxfp4_scorer.h"
#include "ops/indexer/plain_scorer.h"

namespace npu_ops {

class RowScorer {
 public:
  RowScorer(const Kernels& kernels, const IndexerCall& call, const Batch& batch, int threads);

  // Scores the rows from `first` on, one for each destination: a row's visible keys, in order.
  void score(int64_t first, const std::vector<float*>& destinations);

 private:
  using Task = ScoringTask;

  struct alignas(64) Worker {
    std::optional<PlainScorer> plain;
    std::optional<Mxfp4Scorer> mxfp4;
  };

  std::vector<Task> group_rows(int64_t first, int64_t last) const;
  void run(const Task& task, float* const* destinations, Worker& worker) const;

  const Kernels& kernels_;
  const IndexerCall& call_;
  const Batch& batch_;
  std::vector<Worker> workers_;
};

}  // namespace npu_ops
