// Scores MXFP4 queries and keys on the int8 kernels.
//
// A row whose scales lie within three powers of two is int8 times one factor, exactly. Nearly all
// rows are like that. The others are scored again on the fp32 kernel.
#pragma once

#include "core/scratch.h"
#include "ops/indexer/task.h"

namespace npu_ops {

// One for each thread.
class Mxfp4Scorer {
 public:
  Mxfp4Scorer(const Kernels& kernels, const IndexerCall& call, const Batch& batch);

  void run(const ScoringTask& task, float* const* destinations);

 private:
  // The queries of the current task's rows, and a chunk of keys, for one kernel.
  struct Operands {
    const Scorer& scorer;
    const int64_t item_bytes;
    Scratch<char> queries{}, keys{}, tile{};
    int64_t packed_first_row = -1;
  };

  void pack_queries(const ScoringTask& task, Operands& operands);
  void score_chunk(Operands& operands, int64_t count, const RowInSpan* rows, int row_count);
  void score_as_int8(const ScoringTask& task, float* const* destinations);
  void score_as_floats(const ScoringTask& task, const int64_t* positions, int64_t count,
                       float* const* destinations);
  Mxfp4Rows keys_at(int64_t outer, int64_t inner, int64_t count) const;

  const Kernels& kernels_;
  const IndexerCall& call_;
  const Batch& batch_;
  const IndexerShape shape_;
  Operands int8_, floats_;
  bool exact_[kGroupRows] = {};        // whether int8 holds each row's query
  std::vector<int64_t> inexact_keys_;  // positions
  float factors_[2 * kTileMultiple] = {};
  Scratch<float> head_room_;
};

}  // namespace npu_ops
