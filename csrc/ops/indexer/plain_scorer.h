// Scores keys that the instruction set's inner loop reads as they are stored.
#pragma once

#include "core/scratch.h"
#include "ops/indexer/task.h"

namespace npu_ops {

// One for each thread.
class PlainScorer {
 public:
  PlainScorer(const Kernels& kernels, const IndexerCall& call, const Batch& batch);

  void run(const ScoringTask& task, float* const* destinations);

 private:
  const char* pack_queries(const ScoringTask& task);
  KeySpan look_up_keys(const ScoringTask& task);

  const Kernels& kernels_;
  const Scorer& scorer_;
  const IndexerCall& call_;
  const Batch& batch_;
  const IndexerShape shape_;
  const int64_t query_bytes_;
  Scratch<char> queries_, tile_;
  Scratch<const char*> keys_;
  Scratch<float> key_scales_, head_factors_;
  int64_t packed_first_row_ = -1;
};

}  // namespace npu_ops
