#include "ops/metadata/decoder_info.h"

#include <algorithm>
#include <cmath>

#include "core/numbers.h"

namespace npu_ops {
namespace {

using Lengths = std::vector<int64_t>;

constexpr int64_t kPackedMaskRows = 128;

constexpr int64_t as_is(int64_t length) { return length; }
constexpr int64_t packed_rows(int64_t length) {
  return ceil_div(length, kPackedMaskRows) * kPackedMaskRows;
}

template <int64_t size_of(int64_t)>
int64_t sum(const Lengths& lengths) {
  int64_t total = 0;
  for (const int64_t length : lengths) total += size_of(length);
  return total;
}

void check_fits(const Tensor& offsets, int64_t total) {
  if (offsets.given() && total > INT32_MAX) throw OutOfRange("a sum overflows int32");
}

void check_tokens(const Tensor& per_token, int64_t total) {
  if (per_token.given() && per_token.shape[0] != total) throw OutOfRange("a wrong token count");
}

// A copy, so that what was checked is what is used.
Lengths checked_lengths(const DecoderCall::Side& side) {
  Lengths lengths(side.lengths.shape[0]);
  for (size_t request = 0; request < lengths.size(); ++request) {
    const int64_t length = lengths[request] = side.lengths.integer(request);
    if (length < 0 || length > side.longest) throw OutOfRange("a length is out of range");
  }
  const int64_t total = sum<as_is>(lengths);
  check_fits(side.offsets, total);
  check_tokens(side.padding_offsets, total);
  return lengths;
}

template <int64_t size_of(int64_t)>
void write_offsets(const Tensor& out, const Lengths& lengths) {
  if (!out.given()) return;
  int32_t* next = out.items<int32_t>();
  int32_t total = *next++ = 0;
  for (const int64_t length : lengths) *next++ = total += size_of(length);
}

void write_side(const DecoderCall::Side& side, const Lengths& lengths) {
  write_offsets<as_is>(side.offsets, lengths);
  if (!side.padding_offsets.given()) return;
  int32_t* next = side.padding_offsets.items<int32_t>();
  int32_t padding = 0;
  for (const int64_t length : lengths) {
    next = std::fill_n(next, length, padding);
    padding += side.padded_length - length;
  }
}

void write_tokens_info(int32_t* next, const Lengths& lengths) {
  for (size_t request = 0; request < lengths.size(); ++request) {
    for (int32_t position = 0, length = lengths[request]; position < length; ++position) {
      *next++ = request;
      *next++ = position;
    }
  }
}

void write_inv_freq(const DecoderCall::Rotary& rotary, const Lengths& lengths) {
  const int64_t pairs = rotary.out.shape[1];
  std::vector<float> plain(pairs);
  for (int64_t pair = 0; pair < pairs; ++pair) {
    plain[pair] = rotary.cache.given() ? *reinterpret_cast<const float*>(rotary.cache.at(pair))
                                       : rotary.fixed[pair];
  }
  std::vector<double> powers(pairs, 1);
  float* row = rotary.out.items<float>();
  for (const int64_t length : lengths) {
    if (rotary.positions == 0 || length <= rotary.positions || pairs < 2) {
      row = std::copy(plain.begin(), plain.end(), row);
      continue;
    }
    // A larger base slows each pair by the same ratio more than the pair before.
    const double stretch = 1 + rotary.scale * (length - rotary.positions) / rotary.positions;
    double step = std::pow(stretch, -1.0 / (pairs - 1));
    for (int64_t known = 1; known < pairs; known *= 2, step *= step) {
      for (int64_t i = 0; i < lesser(known, pairs - known); ++i)
        powers[known + i] = powers[i] * step;
    }
    for (int64_t pair = 0; pair < pairs; ++pair) *row++ = rotary.fixed[pair] * powers[pair];
  }
}

void write_scales(const DecoderCall::Scales& scales) {
  if (scales.bmm1_out.given()) {
    const float dequant = *scales.dequant_qkv.items<float>();
    float* const out = scales.bmm1_out.items<float>();
    out[0] = dequant * dequant * scales.bmm1;
    out[1] = out[0] * kLog2OfE;
  }
  if (scales.bmm2_out.given()) {
    *scales.bmm2_out.items<float>() =
        *scales.quant_o.items<float>() * *scales.dequant_qkv.items<float>();
  }
  if (scales.tile_counter.given()) *scales.tile_counter.items<uint32_t>() = 0;
}

}  // namespace

void decoder_info(const DecoderCall& call, int threads) {
  const Lengths queries = checked_lengths(call.queries), keys = checked_lengths(call.keys);
  check_fits(call.packed_mask_row_offsets, sum<packed_rows>(queries));
  check_tokens(call.tokens_info, sum<as_is>(queries));

  write_side(call.queries, queries);
  write_side(call.keys, keys);
  write_offsets<packed_rows>(call.packed_mask_row_offsets, queries);
  if (call.padding_count.given()) {
    int32_t* next = call.padding_count.items<int32_t>();
    for (const int64_t length : queries) *next++ = call.queries.padded_length - length;
  }
  if (call.tokens_info.given()) write_tokens_info(call.tokens_info.items<int32_t>(), queries);
  if (const DecoderCall::Mask& mask = call.mask; mask.out.given()) {
    attention_mask(mask.out, mask.rule, queries, mask.over_keys ? keys : queries, threads);
  }
  if (call.rotary.out.given()) write_inv_freq(call.rotary, keys);
  write_scales(call.scales);
}

}  // namespace npu_ops
