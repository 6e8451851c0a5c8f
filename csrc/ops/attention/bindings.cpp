// Reads the arguments that npu_ops/backends/cpu/attention.py names.
#include "ops/attention/attend.h"
#include "ops/attention/sparse_attention.h"
#include "python/arguments.h"

namespace npu_ops {
namespace {

void read_sparse(Arguments& args, SparseCall& call) {
  args.read(call.layout);
  args.read("query", call.query);
  args.read("query_rope", call.query_rope);
  args.read("key", call.key);
  args.read("key_rope", call.key_rope);
  args.read("value", call.value);
  args.read("key_scale", call.key_scale);
  args.read("value_scale", call.value_scale);
  args.read("indices", call.indices);
  args.read("sinks", call.sinks);
  args.read("scale", call.scale);
  args.read("out", call.out);
  args.read("lse", call.lse);
  args.read("max_logits", call.max_logits);
  args.read("fast_rounding", call.fast_rounding);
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
    {"attend", read_attend, attend},
};

}  // namespace
}  // namespace npu_ops
