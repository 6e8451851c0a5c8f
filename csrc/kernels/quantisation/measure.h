// Quantisation's first pass over a tile: each block's peak.
#pragma once

#include "kernels/quantisation/float_input.h"

namespace npu_ops {
namespace {

template <class Input, bool FiniteOnly>
NPU_OPS_INLINE float peak_of(const char* values, int64_t row_stride, int64_t rows,
                             int64_t columns) {
  using Bits = typename Input::Bits;
  Bits peak{};
  for (int64_t row = 0; row < rows; ++row) {
    for_each_step_of<Input::kItemBytes>(
        values + row * row_stride, columns,
        [&](const char* items, int64_t, int64_t) NPU_OPS_INLINE_LAMBDA {
          for (int byte = 0; byte < kStepItems * Input::kItemBytes; byte += kVectorBytes) {
            const Bits size = load<Bits>(items + byte) & Input::kSizeMask;
            peak = larger(peak, FiniteOnly ? size & (size < Input::kInfinity) : size);
          }
        });
  }
  return Input::peak(peak);
}

template <class Input>
NPU_OPS_INLINE float marked_peak(const char* values, int64_t row_stride, int64_t rows,
                                 int64_t columns) {
  const float peak = peak_of<Input, false>(values, row_stride, rows, columns);
  if (__builtin_expect(peak < __builtin_inff(), true)) return peak;
  return -peak_of<Input, true>(values, row_stride, rows, columns);
}

template <class Input>
void measure_as(const BlockTile tile, float* peaks) {
  for (int64_t row = 0; row < tile.rows; row += tile.block_rows) {
    const int64_t rows = lesser(tile.block_rows, tile.rows - row);
    const char* block = tile.values + row * tile.row_stride;
    int64_t left = tile.columns;
    for (; tile.block_columns == kUsualItems && left >= kUsualItems; left -= kUsualItems) {
      *peaks++ = rows == 1 ? marked_peak<Input>(block, 0, 1, kUsualItems)
                           : marked_peak<Input>(block, tile.row_stride, rows, kUsualItems);
      block += kUsualItems * Input::kItemBytes;
    }
    for (int64_t column = 0; column < left; column += tile.block_columns) {
      *peaks++ = marked_peak<Input>(block + column * Input::kItemBytes, tile.row_stride, rows,
                                    lesser(tile.block_columns, left - column));
    }
  }
}

void measure_blocks(const BlockTile& tile, float* peaks) {
  with_input(tile.dtype, [&](auto input) { measure_as<decltype(input)>(tile, peaks); });
}

}  // namespace
}  // namespace npu_ops
