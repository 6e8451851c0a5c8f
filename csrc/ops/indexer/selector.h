// Exact top-k of one row: falling score, equal scores by rising position, NaN last.
#pragma once

#include "core/scratch.h"
#include "kernels/interface.h"

namespace npu_ops {

// Holds one thread's working memory: at most 12 bytes for each score.
class Selector {
 public:
  // Writes the positions of the best min(k, count) scores, best first if `sorted` and else by
  // position, and returns how many.
  int64_t select(const Kernels& kernels, const float* scores, int64_t count, int64_t k, bool sorted,
                 int32_t* chosen);

 private:
  Scratch<int32_t> listed_;  // ranks, and then positions
  Scratch<uint64_t> whole_items_;
  Scratch<uint32_t> distances_;
};

}  // namespace npu_ops
