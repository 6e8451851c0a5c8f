// Quantisation's second pass over a tile: its codes. It prefetches the next tile meanwhile.
#pragma once

#include "kernels/quantisation/float_input.h"

namespace npu_ops {
namespace {

// Encodes the values of one block in one row.
template <class Input, class Code, bool HasFactor>
class Encoder {
 public:
  NPU_OPS_INLINE Encoder(const BlockArrays& blocks, int64_t block)
      : factor_(splat(blocks.factors[block])),
        divisor_(splat(blocks.divisors[block])),
        reciprocal_(splat(blocks.reciprocals[block])) {}

  // Each quotient is started some steps before its use. Otherwise the instructions that wait for it
  // fill the scheduler.
  NPU_OPS_INLINE void encode_usual(const char* values, char* codes, uintptr_t ahead) const {
    constexpr int kLead = 2;
    Step quotients[kUsualSteps];
    NPU_OPS_UNROLL
    for (int step = 0; step < kUsualSteps + kLead; ++step) {
      if (step < kUsualSteps) {
        const int byte = step * kStepItems * Input::kItemBytes;
        quotients[step] = divide<false>(values + byte);
        prefetch_lines(ahead, byte, kStepItems * Input::kItemBytes);
      }
      const int ready = step - kLead;
      if (ready >= 0) write<false>(quotients[ready], codes + ready * kStepItems, kStepItems);
    }
  }

  template <bool Careful>
  NPU_OPS_INLINE void encode(const char* values, int64_t count, char* codes,
                             uintptr_t ahead) const {
    for_each_step_of<Input::kItemBytes>(
        values, count, [&](const char* items, int64_t first, int64_t live) NPU_OPS_INLINE_LAMBDA {
          prefetch_lines(ahead + first * Input::kItemBytes, 0, kStepItems * Input::kItemBytes);
          write<Careful>(divide<Careful>(items), codes + first, live);
        });
  }

 private:
  // At the multiples of 64 in [first, first + count).
  static NPU_OPS_INLINE void prefetch_lines(uintptr_t base, int first, int count) {
    for (int byte = ceil_div(first, 64) * 64; byte < first + count; byte += 64) {
      __builtin_prefetch(reinterpret_cast<const char*>(base + byte));
    }
  }

  // The product with a reciprocal would misplace ties. One correction by its exact remainder makes
  // it the correctly rounded quotient (Markstein's step), at a fraction of a division's cost.
  template <bool Careful>
  NPU_OPS_INLINE F32 quotient(F32 value) const {
    if constexpr (HasFactor) value *= factor_;
    if constexpr (Careful || !kFusedIsFast) return value / divisor_;
    const F32 close = value * reciprocal_;
    return fused_multiply_add(fused_multiply_add(close, -divisor_, value), reciprocal_, close);
  }

  template <bool Careful>
  NPU_OPS_INLINE Step divide(const char* items) const {
    const Step step = Input::template load<Code::kRoundsSizes>(items);
    return {quotient<Careful>(step.a), quotient<Careful>(step.b), step.signs};
  }

  template <bool Careful>
  static NPU_OPS_INLINE void write(const Step& step, char* codes, int64_t count) {
    typedef uint8_t Bytes __attribute__((vector_size(kStepItems)));
    const auto round = [](F32 value) NPU_OPS_INLINE_LAMBDA {
      if constexpr (Careful) {
        value =
            larger(value < Code::kLargest ? value : splat(Code::kLargest), splat(-Code::kLargest));
      }
      return Code::round(value);
    };
    U16 result = Code::with_sign(Input::merge(round(step.a), round(step.b)), step.signs);
    if constexpr (Careful) {
      const U16 is_nan = Input::merge((U32)(step.a != step.a), (U32)(step.b != step.b));
      result = (result & ~is_nan) | (is_nan & Code::kNaN);
    }
    const Bytes bytes = __builtin_convertvector(result, Bytes);
    std::memcpy(codes, &bytes, count);
  }

  const F32 factor_, divisor_, reciprocal_;
};

// Out of line, to keep the usual loop's registers free.
template <class Input, class Code>
__attribute__((noinline)) void encode_unusual(const char* values, int64_t count,
                                              const BlockArrays& blocks, int64_t block, char* codes,
                                              uintptr_t ahead) {
  const Encoder<Input, Code, true> encoder(blocks, block);
  if (blocks.reciprocals[block] == 0) {
    encoder.template encode<true>(values, count, codes, ahead);
  } else {
    encoder.template encode<false>(values, count, codes, ahead);
  }
}

template <class Input, class Code, bool HasFactor>
void encode_row(const char* values, int64_t columns, int64_t block_columns,
                const BlockArrays& blocks, int64_t block, char* codes, uintptr_t next_values) {
  for (int64_t column = 0; column < columns; ++block) {
    const int64_t end = lesser(column + block_columns, columns);
    const Encoder<Input, Code, HasFactor> encoder(blocks, block);
    const int64_t last_usual = blocks.reciprocals[block] == 0 ? -1 : end - kUsualItems;
    for (; column <= last_usual; column += kUsualItems) {
      const int64_t byte = column * Input::kItemBytes;
      encoder.encode_usual(values + byte, codes + column, next_values + byte);
    }
    if (__builtin_expect(column < end, false)) {
      const int64_t byte = column * Input::kItemBytes;
      encode_unusual<Input, Code>(values + byte, end - column, blocks, block, codes + column,
                                  next_values + byte);
      column = end;
    }
  }
}

template <class Input, class Code>
void encode_as(const BlockTile& tile, const ScaleRule& rule, const BlockArrays& blocks,
               const CodeTile& out) {
  auto encode = encode_row<Input, Code, false>;
  if constexpr (__is_same(Code, E4M3Code)) {
    if (rule.fastdeploy) encode = encode_row<Input, Code, true>;
  }
  const int64_t blocks_across = ceil_div(tile.columns, tile.block_columns);
  for (int64_t row = 0, first_block = 0, left_in_block = tile.block_rows; row < tile.rows; ++row) {
    encode(tile.values + row * tile.row_stride, tile.columns, tile.block_columns, blocks,
           first_block, out.codes + row * out.row_stride,
           reinterpret_cast<uintptr_t>(tile.next_values) + row * tile.row_stride);
    if (--left_in_block == 0) {
      left_in_block = tile.block_rows;
      first_block += blocks_across;
    }
  }
}

void encode_blocks(const BlockTile& tile, const ScaleRule& rule, const BlockArrays& blocks,
                   const CodeTile& out) {
  with_input(tile.dtype, [&](auto input) {
    with_code(out.dtype, [&](auto code) {
      encode_as<decltype(input), decltype(code)>(tile, rule, blocks, out);
    });
  });
}

}  // namespace
}  // namespace npu_ops
