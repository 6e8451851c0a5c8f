// Scores rows of a batch: splits them into tasks, looks up pages and feeds the ISA's inner loop.
#pragma once

#include <memory>
#include <vector>

#include "core/scratch.h"
#include "ops/indexer/mxfp4_scorer.h"

namespace npu_ops {

class RowScorer {
 public:
  RowScorer(const Kernels& kernels, const IndexerCall& call, const Batch& batch, int threads);

  // Scores the rows from `first` on, one for each destination: a row's visible keys, in order.
  void score(int64_t first, const std::vector<float*>& destinations);

 private:
  using Task = ScoringTask;

  struct alignas(64) Worker {
    Scratch<char> queries, tile;
    Scratch<const char*> keys;
    Scratch<float> key_scales, head_factors;
    int64_t packed_first_row = -1;
    std::unique_ptr<Mxfp4Scorer> mxfp4;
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
