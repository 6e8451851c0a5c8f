// A batch's offsets, mask, rotary frequencies and attention scales. Every output is optional and
// contiguous, and the inputs that it needs are given.
#pragma once

#include "core/tensor.h"
#include "ops/metadata/attention_mask.h"

namespace npu_ops {

struct DecoderCall {
  struct Side {
    Tensor lengths;  // [requests]
    int64_t longest, padded_length;
    Tensor offsets;          // [requests + 1]
    Tensor padding_offsets;  // [tokens]
  } queries, keys;

  Tensor packed_mask_row_offsets;  // [requests + 1]
  Tensor padding_count;            // [requests]
  Tensor tokens_info;              // [tokens, 2]

  struct Mask {
    Tensor out;  // [requests, heads, rows, columns]
    MaskRule rule;
    bool over_keys;  // or else the columns are the queries themselves
  } mask;

  struct Rotary {
    Tensor out;           // [requests, pairs]
    Tensor cache;         // [pairs]: if given, every row
    const double* fixed;  // [pairs]: the row of a request that is not stretched
    int64_t positions;    // longer requests are stretched, unless this is 0
    double scale;
  } rotary;

  struct Scales {
    Tensor bmm1_out, bmm2_out, tile_counter;
    Tensor dequant_qkv, quant_o;
    float bmm1;
  } scales;
};

// Shapes and dtypes are the caller's to check. A bad length or sum throws OutOfRange.
void decoder_info(const DecoderCall& call, int threads);

}  // namespace npu_ops
