// Reads the arguments that npu_ops/backends/cpu/quantisation.py names.
#include "ops/quantisation/dequantise.h"
#include "ops/quantisation/quantise.h"
#include "python/arguments.h"

namespace npu_ops {
namespace {

void read_quantise(Arguments& args, QuantiseCall& call) {
  args.read("x", call.x);
  args.read("codes", call.codes);
  args.read("scales", call.scales);
  args.read("block_rows", call.block_rows);
  args.read("block_columns", call.block_columns);
  args.read("per_tensor", call.per_tensor);
  args.read("live_rows", call.live_rows);
  args.read("smooth", call.smooth);
  args.read("group_ends", call.group_ends);
}

void read_ascend(Arguments& args, QuantiseCall& call) {
  read_quantise(args, call);
  args.read("largest_code", call.rule.largest_code);
  args.read("ceiling", call.rule.ceiling);
}

void read_fastdeploy(Arguments& args, QuantiseCall& call) {
  read_quantise(args, call);
  call.rule.fastdeploy = true;
  args.read("fine_grained", call.rule.fine_grained);
  args.read("power_of_two", call.rule.power_of_two);
}

void read_dequantise(Arguments& args, DequantiseCall& call) {
  args.read("codes", call.codes);
  args.read("scales", call.scales);
  args.read("out", call.out);
  args.read("block_rows", call.block_rows);
  args.read("block_columns", call.block_columns);
}

const Binding kBindings[] = {
    {"ascend_quantise", read_ascend, quantise},
    {"fastdeploy_quantise", read_fastdeploy, quantise},
    {"dequantise", read_dequantise, dequantise},
};

}  // namespace
}  // namespace npu_ops
