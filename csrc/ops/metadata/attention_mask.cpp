#include "ops/metadata/attention_mask.h"

#include <algorithm>

#include "core/huge_pages.h"
#include "core/numbers.h"
#include "core/parallel.h"

namespace npu_ops {
namespace {

constexpr int64_t kBytesPerTask = 1 << 21;

uint64_t bits_of_one(DType dtype) {
  switch (dtype) {
    case DType::kFloat8:
      return 0x38;
    case DType::kFloat8E5M2:
      return 0x3c;
    case DType::kBFloat16:
      return 0x3f80;
    case DType::kFloat16:
      return 0x3c00;
    case DType::kFloat32:
      return 0x3f800000;
    case DType::kFloat64:
      return 0x3ff0000000000000;
    default:
      return 1;
  }
}

struct Run {
  int64_t first, end;
};

// Every rule allows one run of keys. Block sparsity adds stripes before it.
Run run_of(const MaskRule& rule, int64_t row, int64_t queries, int64_t keys) {
  if (row >= queries) return {0, 0};
  const int64_t end = greater(0, row + keys - queries + 1);
  switch (rule.type) {
    case MaskType::kPadding:
      return {0, keys};
    case MaskType::kBidirectional:
    case MaskType::kBidirectionalGlm:
      return {0, row == queries - 1 ? keys : greater(0, keys - 1)};
    case MaskType::kSlidingWindow:
      return {greater(0, end - rule.window), end};
    case MaskType::kBlockSparse: {
      const int64_t first_block = greater(0, ceil_div(end, rule.block_size) - rule.local_blocks);
      return {lesser(first_block * rule.block_size, end), end};
    }
    default:
      return {0, end};
  }
}

template <class Item>
void write_row(Item* row, int64_t columns, Item one, const MaskRule& rule, int64_t head, Run run) {
  std::memset(row, 0, run.first * sizeof(Item));
  if (rule.type == MaskType::kBlockSparse) {
    const int64_t stride = rule.vertical_stride, size = rule.block_size;
    const int64_t first_block = stride - 1 - head * rule.head_step % stride;
    for (int64_t at = first_block * size; at < run.first; at += stride * size) {
      std::fill(row + at, row + lesser(at + size, run.first), one);
    }
  }
  std::fill(row + run.first, row + run.end, one);
  std::memset(row + run.end, 0, (columns - run.end) * sizeof(Item));
}

template <class Item>
void write_rows(const Tensor& mask, const MaskRule& rule, const std::vector<int64_t>& queries,
                const std::vector<int64_t>& keys, int threads) {
  const int64_t heads = mask.shape[1], rows = mask.shape[2], width = mask.shape[3];
  const int64_t lines = mask.shape[0] * heads * rows;
  if (lines == 0 || width == 0) return;
  const int64_t lines_per_task = ceil_div(kBytesPerTask, width * sizeof(Item));
  const Item one = bits_of_one(mask.dtype);

  prefer_huge_pages(mask);
  parallel_for(ceil_div(lines, lines_per_task), threads, [&](int64_t task, int) {
    const int64_t last = lesser(lines, (task + 1) * lines_per_task);
    for (int64_t line = task * lines_per_task; line < last;) {
      const int64_t request = line / rows / heads, head = line / rows % heads;
      for (int64_t row = line % rows; row < rows && line < last; ++row, ++line) {
        const Run run = run_of(rule, row, queries[request], keys[request]);
        write_row(mask.items<Item>() + line * width, width, one, rule, head, run);
      }
    }
  });
}

}  // namespace

void attention_mask(const Tensor& mask, const MaskRule& rule, const std::vector<int64_t>& queries,
                    const std::vector<int64_t>& keys, int threads) {
  switch (item_bytes(mask.dtype)) {
    case 1:
      return write_rows<uint8_t>(mask, rule, queries, keys, threads);
    case 2:
      return write_rows<uint16_t>(mask, rule, queries, keys, threads);
    case 4:
      return write_rows<uint32_t>(mask, rule, queries, keys, threads);
    default:
      return write_rows<uint64_t>(mask, rule, queries, keys, threads);
  }
}

}  // namespace npu_ops
