// Reads the arguments that npu_ops/backends/cpu/metadata.py names.
#include "ops/metadata/decoder_info.h"
#include "python/arguments.h"

namespace npu_ops {
namespace {

MaskType mask_type(const std::string& name) {
  if (name == "padding") return MaskType::kPadding;
  if (name == "causal") return MaskType::kCausal;
  if (name == "sliding_window") return MaskType::kSlidingWindow;
  if (name == "bidirectional") return MaskType::kBidirectional;
  if (name == "bidirectional_glm") return MaskType::kBidirectionalGlm;
  if (name == "block_sparse") return MaskType::kBlockSparse;
  throw std::invalid_argument("no mask type is named " + name);
}

void read_decoder_info(Arguments& args, DecoderCall& call) {
  args.read("q_lens", call.queries.lengths);
  args.read("longest_q", call.queries.longest);
  args.read("q_offsets", call.queries.offsets);
  args.read("padding_offsets", call.queries.padding_offsets);
  call.queries.padded_length = call.queries.longest;
  args.read("kv_lens", call.keys.lengths);
  args.read("longest_kv", call.keys.longest);
  args.read("max_encoder_len", call.keys.padded_length);
  args.read("kv_offsets", call.keys.offsets);
  args.read("encoder_padding_offsets", call.keys.padding_offsets);
  args.read("packed_mask_row_offsets", call.packed_mask_row_offsets);
  args.read("padding_count", call.padding_count);
  args.read("tokens_info", call.tokens_info);

  args.read("mask", call.mask.out);
  args.read("over_kv_lens", call.mask.over_keys);
  call.mask.rule.type = mask_type(args.text("kind"));
  args.read("window", call.mask.rule.window);
  args.read("block_size", call.mask.rule.block_size);
  args.read("local_blocks", call.mask.rule.local_blocks);
  args.read("vertical_stride", call.mask.rule.vertical_stride);
  args.read("head_step", call.mask.rule.head_step);

  args.read("inv_freq", call.rotary.out);
  args.read("inv_freq_cache", call.rotary.cache);
  args.read("frequencies", call.rotary.fixed);
  args.read("positions", call.rotary.positions);
  args.read("scale", call.rotary.scale);

  args.read("bmm1_scale", call.scales.bmm1_out);
  args.read("bmm2_scale", call.scales.bmm2_out);
  args.read("tile_counter", call.scales.tile_counter);
  args.read("dequant_qkv", call.scales.dequant_qkv);
  args.read("quant_o", call.scales.quant_o);
  args.read("bmm1", call.scales.bmm1);
}

void run_decoder_info(const Kernels&, const DecoderCall& call, int threads) {
  decoder_info(call, threads);
}

const Binding kBinding{"decoder_info", read_decoder_info, run_decoder_info};

}  // namespace
}  // namespace npu_ops
