// Reads the arguments that npu_ops/backends/cpu/compression.py names.
#include "ops/compression/compress.h"
#include "python/arguments.h"

namespace npu_ops {
namespace {

void read_compress(Arguments& args, CompressCall& call) {
  args.read("query_lens", call.queries.lens);
  args.read("packed_queries", call.queries.packed);
  args.read("key_lens", call.key_lens);
  args.read("state_table", call.state_table);
  args.read("block_table", call.block_table);
  args.read("values", call.values);
  args.read("logits", call.logits);
  args.read("position_bias", call.position_bias);
  args.read("norm_weight", call.norm_weight);
  args.read("inv_freq", call.inv_freq);
  args.read("state", call.state);
  args.read("cache", call.cache);
  args.read("eps", call.eps);
  args.read("hadamard", call.hadamard);
  args.read("power_of_two", call.power_of_two);
}

const Binding kBinding{"compress", read_compress, compress};

}  // namespace
}  // namespace npu_ops
