// Quantisation's two passes over a tile: each block's peak, and then its codes.
#pragma once

#include "kernels/minifloat.h"

namespace npu_ops {
namespace {

// Both passes take this many values at a time: one vector of 16-bit lanes.
constexpr int kStepItems = 2 * kLanes;

// An Input reads one step. Without their signs, floats order as their bits do.
//   Bits, kInfinity        integer lanes as wide as an item, and the least value that is not finite
//   peak(bits)             the largest lane, as a float
//   load(items, a, b)      the sizes as two fp32 vectors, in any order; returns the signs, in order
//   merge(a, b)            the low halves of two such vectors, in order
template <bool IsBFloat16>
struct HalfInput {
  using Bits = I16;
  static constexpr int kItemBytes = 2;
  static constexpr int16_t kSizeMask = 0x7fff, kInfinity = IsBFloat16 ? 0x7f80 : 0x7c00;

  static NPU_OPS_INLINE float peak(I16 sizes) {
    const uint32_t half = largest_lane(larger((I32)sizes, (I32)((U32)sizes << 16))) >> 16;
    return IsBFloat16 ? ((F32)splat(half << 16))[0] : from_low_halves(splat(half))[0];
  }
  static NPU_OPS_INLINE U16 load(const char* items, F32& even, F32& odd) {
    const U32 pairs = npu_ops::load<U32>(items), sizes = pairs & 0x7fff7fff;
    if constexpr (IsBFloat16) {
      even = (F32)(sizes << 16);
      odd = (F32)(pairs & 0x7fff0000);
    } else {
      split_halves(sizes, even, odd);
    }
    return (U16)pairs;
  }
  static NPU_OPS_INLINE U16 merge(U32 even, U32 odd) { return (U16)((even & 0xffff) | odd << 16); }
};

struct FloatInput {
  using Bits = I32;
  static constexpr int kItemBytes = 4;
  static constexpr int32_t kSizeMask = 0x7fffffff, kInfinity = 0x7f800000;

  static NPU_OPS_INLINE float peak(I32 sizes) { return ((F32)splat(largest_lane(sizes)))[0]; }
  static NPU_OPS_INLINE U16 load(const char* items, F32& first, F32& second) {
    const U32 a = npu_ops::load<U32>(items), b = npu_ops::load<U32>(items + kVectorBytes);
    first = (F32)(a & kSizeMask);
    second = (F32)(b & kSizeMask);
    return merge(a >> 16, b >> 16);
  }
  static NPU_OPS_INLINE U16 merge(U32 first, U32 second) { return low_halves(first, second); }
};

template <class Visit>
NPU_OPS_INLINE void with_input(DType dtype, Visit visit) {
  if (dtype == DType::kBFloat16) return visit(HalfInput<true>{});
  if (dtype == DType::kFloat16) return visit(HalfInput<false>{});
  return visit(FloatInput{});
}

// Calls step(items, first item, how many count). A last, short step is padded with zeros.
template <class Input, class Step>
NPU_OPS_INLINE void for_each_step_of(const char* values, int64_t count, Step step) {
  int64_t next = 0;
  for (; next + kStepItems <= count; next += kStepItems) {
    step(values + next * Input::kItemBytes, next, kStepItems);
  }
  if (__builtin_expect(next < count, false)) {
    char padded[kStepItems * Input::kItemBytes] = {};
    std::memcpy(padded, values + next * Input::kItemBytes, (count - next) * Input::kItemBytes);
    step(padded, next, count - next);
  }
}

template <class Input, bool FiniteOnly>
NPU_OPS_INLINE float peak_of(const char* values, int64_t row_stride, int64_t rows,
                             int64_t columns) {
  using Bits = typename Input::Bits;
  Bits peak{};
  for (int64_t row = 0; row < rows; ++row) {
    for_each_step_of<Input>(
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
void measure_as(const BlockTile tile, Peak* peaks) {
  for (int64_t row = 0; row < tile.rows; row += tile.block_rows) {
    const int64_t rows = lesser(tile.block_rows, tile.rows - row);
    for (int64_t column = 0; column < tile.columns; column += tile.block_columns) {
      const int64_t columns = lesser(tile.block_columns, tile.columns - column);
      const char* const block = tile.values + row * tile.row_stride + column * Input::kItemBytes;
      const float peak = peak_of<Input, false>(block, tile.row_stride, rows, columns);
      if (__builtin_expect(peak < __builtin_inff(), true)) {
        *peaks++ = {peak, true};
      } else {
        *peaks++ = {peak_of<Input, true>(block, tile.row_stride, rows, columns), false};
      }
    }
  }
}

void measure_blocks(const BlockTile& tile, Peak* peaks) {
  with_input(tile.dtype, [&](auto input) { measure_as<decltype(input)>(tile, peaks); });
}

template <class Input, class Code, bool MayOverflow>
NPU_OPS_INLINE void encode_run(const char* values, int64_t count, const Ratio& ratio, char* codes,
                               uintptr_t ahead) {
  typedef uint8_t Bytes __attribute__((vector_size(kStepItems)));
  const F32 factor = splat(ratio.factor), divisor = splat(ratio.divisor);
  for_each_step_of<Input>(
      values, count, [&](const char* items, int64_t first, int64_t live) NPU_OPS_INLINE_LAMBDA {
        for (int byte = 0; byte < kStepItems * Input::kItemBytes; byte += 64) {
          __builtin_prefetch(reinterpret_cast<char*>(ahead + first * Input::kItemBytes + byte));
        }
        F32 a, b;
        const U16 signs = Input::load(items, a, b);
        // A true division: multiplying by a reciprocal would misplace ties.
        a = a * factor / divisor;
        b = b * factor / divisor;
        const auto round = [](F32 size) NPU_OPS_INLINE_LAMBDA {
          if constexpr (MayOverflow) size = size < Code::kLargest ? size : splat(Code::kLargest);
          return Code::round(size);
        };
        U16 result = Code::with_sign(Input::merge(round(a), round(b)), signs);
        if constexpr (MayOverflow) {
          const U16 is_nan = Input::merge((U32)(a != a), (U32)(b != b));
          result = (result & ~is_nan) | (is_nan & Code::kNaN);
        }
        const Bytes bytes = __builtin_convertvector(result, Bytes);
        std::memcpy(codes + first, &bytes, live);
      });
}

template <class Input, class Code>
void encode_as(const BlockTile tile, const Ratio* ratios, const CodeTile out) {
  const int64_t blocks_across = ceil_div(tile.columns, tile.block_columns);
  for (int64_t row = 0, left_in_block = tile.block_rows; row < tile.rows; ++row) {
    const Ratio* ratio = ratios;
    for (int64_t column = 0; column < tile.columns; column += tile.block_columns, ++ratio) {
      const int64_t count = lesser(tile.block_columns, tile.columns - column);
      const int64_t offset = row * tile.row_stride + column * Input::kItemBytes;
      const uintptr_t ahead = reinterpret_cast<uintptr_t>(tile.next_values) + offset;
      char* const codes = out.codes + row * out.row_stride + column;
      if (__builtin_expect(ratio->may_overflow, false)) {
        encode_run<Input, Code, true>(tile.values + offset, count, *ratio, codes, ahead);
      } else {
        encode_run<Input, Code, false>(tile.values + offset, count, *ratio, codes, ahead);
      }
    }
    if (--left_in_block == 0) {
      left_in_block = tile.block_rows;
      ratios += blocks_across;
    }
  }
}

void encode_blocks(const BlockTile& tile, const Ratio* ratios, const CodeTile& out) {
  with_input(tile.dtype, [&](auto input) {
    with_code(out.dtype,
              [&](auto code) { encode_as<decltype(input), decltype(code)>(tile, ratios, out); });
  });
}

}  // namespace
}  // namespace npu_ops
