#pragma once

#include <vector>

#include "core/tensor.h"

namespace npu_ops {

enum class MaskType {
  kPadding,
  kCausal,
  kSlidingWindow,
  kBidirectional,
  kBidirectionalGlm,
  kBlockSparse
};

struct MaskRule {
  MaskType type;
  int64_t window;
  int64_t block_size, local_blocks, vertical_stride, head_step;
};

// Writes every element of `mask`, which is [requests, heads, rows, columns] and contiguous. The
// lengths are the caller's to check.
void attention_mask(const Tensor& mask, const MaskRule& rule, const std::vector<int64_t>& queries,
                    const std::vector<int64_t>& keys, int threads);

}  // namespace npu_ops
