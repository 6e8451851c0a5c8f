// Reads the arguments that npu_ops/backends/cpu/attention.py names.
#include "ops/attention/attend.h"
#include "ops/attention/compressed_attention.h"
#include "python/arguments.h"

namespace npu_ops {
namespace {

void read_sparse(Arguments& args, SparseCall& call) {
  args.read(call.source.layout);
  args.read("query", call.query);
  args.read("query_rope", call.query_rope);
  args.read("key", call.source.key);
  args.read("key_rope", call.source.key_rope);
  args.read("value", call.source.value);
  args.read("key_scale", call.source.key_scale);
  args.read("value_scale", call.source.value_scale);
  args.read("indices", call.source.indices);
  args.read("sinks", call.sinks);
  args.read("scale", call.scale);
  args.read("out", call.out);
  args.read("lse", call.lse);
  args.read("max_logits", call.max_logits);
  args.read("fast_rounding", call.fast_rounding);
}

void read_source(Arguments& args, const std::string& name, CompressedCall::Source& source) {
  args.read(source.layout, name + "_");
  args.read(name, source.rows);
  args.read(name + "_indices", source.indices);
}

void read_compressed(Arguments& args, CompressedCall& call) {
  bool has_compressed;
  args.read("has_compressed", has_compressed);
  read_source(args, "window", call.window);
  if (has_compressed) read_source(args, "compressed", call.compressed);
  args.read("query", call.query);
  args.read("sinks", call.sinks);
  args.read("scale", call.scale);
  args.read("out", call.out);
  args.read("lse", call.lse);
}

void read_attend(Arguments& args, AttendCall& call) {
  args.read("query", call.query);
  args.read("keys", call.keys);
  args.read("values", call.values);
  args.read("key_format", call.key_format);
  args.read("value_format", call.value_format);
  args.read("block_table", call.block_table);
  args.read("length", call.length);
  args.read("scale", call.scale);
  args.read("causal", call.causal);
  args.read("out", call.out);
}

const Binding kBindings[] = {
    {"sparse_attention", read_sparse, sparse_attention},
    {"compressed_attention", read_compressed, compressed_attention},
    {"attend", read_attend, attend},
};

}  // namespace
}  // namespace npu_ops
