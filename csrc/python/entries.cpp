#include "python/entries.h"

#include <array>

#include "ops/attention/attend.h"
#include "ops/attention/sparse_attention.h"
#include "ops/indexer/indexer.h"
#include "ops/indexer/prolog.h"
#include "ops/indexer/topk.h"
#include "ops/kv_cache/cache_writers.h"
#include "ops/kv_cache/row_codec.h"
#include "ops/metadata/decoder_info.h"
#include "ops/quantisation/dequantise.h"
#include "ops/quantisation/quantise.h"

namespace npu_ops {
namespace {

template <size_t Count, class T>
std::array<T, Count> exactly(const std::vector<T>& items) {
  if (items.size() != Count) throw std::invalid_argument("wrong number of kernel arguments");
  std::array<T, Count> array{};
  std::copy(items.begin(), items.end(), array.begin());
  return array;
}

void run_indexer(const Kernels& kernels, const std::vector<Tensor>& tensors, const Options& options,
                 int threads) {
  const auto [query, key, weights, query_scale, key_scale, query_lens, key_lens, block_table,
              key_ranges, indices, scores] = exactly<11>(tensors);
  const auto [requests, packed_queries, packed_keys, causal, ascend_rounding, sorted, columns] =
      exactly<7>(options.integers);
  const BatchLayout layout{requests,
                           {query_lens, {}, packed_queries != 0},
                           {key_lens, block_table, packed_keys != 0},
                           causal != 0,
                           key_ranges};
  const IndexerCall call{layout, query, weights, query_scale, key, key_scale, ascend_rounding != 0};
  float* const score_data = reinterpret_cast<float*>(scores.data);
  if (indices.given()) {
    int32_t* const index_data = reinterpret_cast<int32_t*>(indices.data);
    indexer_select(kernels, call, columns, sorted, index_data, score_data, threads);
  } else {
    indexer_scores(kernels, call, columns, score_data, threads);
  }
}

void run_topk(const Kernels& kernels, const std::vector<Tensor>& tensors, const Options& options,
              int threads) {
  const auto [scores, lengths, indices] = exactly<3>(tensors);
  const auto [sorted] = exactly<1>(options.integers);
  int32_t* const index_data = reinterpret_cast<int32_t*>(indices.data);
  topk(kernels, {scores, lengths, indices.shape[1], sorted != 0, index_data}, threads);
}

// The rule's own options follow the three that both rules have.
void run_quantise(const Kernels& kernels, const std::vector<Tensor>& tensors,
                  const Options& options, ScaleRule rule, int threads) {
  const auto [x, codes, scales, live_rows, smooth, group_ends] = exactly<6>(tensors);
  const int64_t block_rows = options.integers.at(0), block_columns = options.integers.at(1);
  const bool per_tensor = options.integers.at(2);
  quantise(kernels,
           {x, codes, scales, block_rows, block_columns, per_tensor, rule, live_rows, smooth,
            group_ends},
           threads);
}

void run_ascend_quantise(const Kernels& kernels, const std::vector<Tensor>& tensors,
                         const Options& options, int threads) {
  const auto [largest_code, ceiling] = exactly<2>(options.reals);
  const ScaleRule rule{false, static_cast<float>(largest_code), static_cast<float>(ceiling), false,
                       false};
  run_quantise(kernels, tensors, options, rule, threads);
}

void run_fastdeploy_quantise(const Kernels& kernels, const std::vector<Tensor>& tensors,
                             const Options& options, int threads) {
  const ScaleRule rule{true, 0, 0, options.integers.at(3) != 0, options.integers.at(4) != 0};
  run_quantise(kernels, tensors, options, rule, threads);
}

void run_dequantise(const Kernels& kernels, const std::vector<Tensor>& tensors,
                    const Options& options, int threads) {
  const auto [codes, scales, out] = exactly<3>(tensors);
  const auto [block_rows, block_columns] = exactly<2>(options.integers);
  dequantise(kernels, {codes, scales, out, block_rows, block_columns}, threads);
}

void run_decoder_info(const Kernels&, const std::vector<Tensor>& tensors, const Options& options,
                      int threads) {
  const auto [q_lens, kv_lens, cache, dequant_qkv, quant_o, q_offsets, kv_offsets, packed_rows,
              padding, encoder_padding, padding_count, tokens_info, mask, inv_freq, bmm1_scale,
              bmm2_scale, tile_counter] = exactly<17>(tensors);
  const auto [longest_q, longest_kv, max_encoder_len, mask_type, over_kv_lens, window, block_size,
              local_blocks, vertical_stride, head_step, positions] = exactly<11>(options.integers);
  const double scale = options.reals.at(0), bmm1 = options.reals.at(1);
  const MaskRule rule{static_cast<MaskType>(mask_type),
                      window,
                      block_size,
                      local_blocks,
                      vertical_stride,
                      head_step};
  decoder_info(
      {{q_lens, longest_q, longest_q, q_offsets, padding},
       {kv_lens, longest_kv, max_encoder_len, kv_offsets, encoder_padding},
       packed_rows,
       padding_count,
       tokens_info,
       {mask, rule, over_kv_lens != 0},
       {inv_freq, cache, options.reals.data() + 2, positions, scale},
       {bmm1_scale, bmm2_scale, tile_counter, dequant_qkv, quant_o, static_cast<float>(bmm1)}},
      threads);
}

void run_encode_rows(const Kernels& kernels, const std::vector<Tensor>& tensors,
                     const Options& options, int threads) {
  const auto [values, rows] = exactly<2>(tensors);
  encode_rows(kernels, values, static_cast<Codec>(options.integers.at(0)), rows.data, threads);
}

void run_decode_rows(const Kernels& kernels, const std::vector<Tensor>& tensors,
                     const Options& options, int threads) {
  const auto [rows, values] = exactly<2>(tensors);
  decode_rows(kernels, rows.data, static_cast<Codec>(options.integers.at(0)), values, threads);
}

void run_attend(const Kernels& kernels, const std::vector<Tensor>& tensors, const Options& options,
                int threads) {
  const auto [query, keys, values, block_table, length, out] = exactly<6>(tensors);
  const auto [key_codec, value_codec, causal] = exactly<3>(options.integers);
  attend(kernels,
         {query, keys, values, static_cast<Codec>(key_codec), static_cast<Codec>(value_codec),
          block_table, length, static_cast<float>(options.reals.at(0)), causal != 0, out},
         threads);
}

void run_sparse_attention(const Kernels& kernels, const std::vector<Tensor>& tensors,
                          const Options& options, int threads) {
  const auto [query, query_rope, key, key_rope, value, key_scale, value_scale, indices, sinks,
              query_lens, key_lens, block_table, out, lse] = exactly<14>(tensors);
  const auto [requests, packed_queries, packed_keys, causal] = exactly<4>(options.integers);
  const BatchLayout layout{requests,
                           {query_lens, {}, packed_queries != 0},
                           {key_lens, block_table, packed_keys != 0},
                           causal != 0,
                           {}};
  sparse_attention(kernels,
                   {layout, query, query_rope, key, key_rope, value, key_scale, value_scale,
                    indices, sinks, static_cast<float>(options.reals.at(0)), out, lse},
                   threads);
}

void run_positions_to_slots(const Kernels&, const std::vector<Tensor>& tensors,
                            const Options& options, int threads) {
  const auto [indices, query_lens, block_table, slots] = exactly<4>(tensors);
  const auto [packed, page_size] = exactly<2>(options.integers);
  positions_to_slots({query_lens, {}, packed != 0}, indices, block_table, page_size, slots,
                     threads);
}

void run_write_cache(const Kernels& kernels, const std::vector<Tensor>& tensors,
                     const Options& options, int) {
  const auto [cache, scale_cache, slots, rows] = exactly<4>(tensors);
  if (!scale_cache.given()) return write_cache(cache, slots, rows);
  write_quantised_cache(kernels, cache, scale_cache, slots, rows, options.integers.at(0));
}

void run_prolog(const Kernels& kernels, const std::vector<Tensor>& tensors, const Options& options,
                int threads) {
  const auto [query, key, weights, cos, sin, norm_weight, norm_bias, key_cache, key_scale_cache,
              slots, query_out, query_scale, weights_out] = exactly<13>(tensors);
  const auto [interleaved, rope_last, hadamard, power_of_two] = exactly<4>(options.integers);
  indexer_prolog(kernels,
                 {query, key, weights, cos, sin, norm_weight, norm_bias, key_cache, key_scale_cache,
                  slots, static_cast<float>(options.reals.at(0)), interleaved != 0, rope_last != 0,
                  hadamard != 0, power_of_two != 0, query_out, query_scale, weights_out},
                 threads);
}

}  // namespace

Entry find_entry(std::string_view name) {
  if (name == "indexer") return run_indexer;
  if (name == "ascend_quantise") return run_ascend_quantise;
  if (name == "fastdeploy_quantise") return run_fastdeploy_quantise;
  if (name == "dequantise") return run_dequantise;
  if (name == "decoder_info") return run_decoder_info;
  if (name == "encode_rows") return run_encode_rows;
  if (name == "decode_rows") return run_decode_rows;
  if (name == "attend") return run_attend;
  if (name == "sparse_attention") return run_sparse_attention;
  if (name == "positions_to_slots") return run_positions_to_slots;
  if (name == "write_cache") return run_write_cache;
  if (name == "prolog") return run_prolog;
  if (name == "topk") return run_topk;
  throw std::invalid_argument("no such kernel");
}

}  // namespace npu_ops
