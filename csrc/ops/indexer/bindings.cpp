// Reads the arguments that npu_ops/backends/cpu/indexer.py names.
#include "ops/indexer/indexer.h"
#include "ops/indexer/prolog.h"
#include "ops/indexer/topk.h"
#include "python/arguments.h"

namespace npu_ops {
namespace {

struct IndexerLaunch : IndexerCall {
  Tensor indices, scores;  // with no indices, every score is wanted
  int64_t columns;
  bool sorted;
};

void read_indexer(Arguments& args, IndexerLaunch& call) {
  args.read(call.layout);
  args.read("query", call.query);
  args.read("key", call.key);
  args.read("format", call.format);
  args.read("weights", call.weights);
  args.read("query_scale", call.query_scale);
  args.read("key_scale", call.key_scale);
  args.read("ascend_rounding", call.ascend_rounding);
  args.read("indices", call.indices);
  args.read("scores", call.scores);
  args.read("columns", call.columns);
  args.read("sorted", call.sorted);
}

void run_indexer(const Kernels& kernels, const IndexerLaunch& call, int threads) {
  float* const scores = call.scores.items<float>();
  if (!call.indices.given()) return indexer_scores(kernels, call, call.columns, scores, threads);
  indexer_select(kernels, call, call.columns, call.sorted, call.indices.items<int32_t>(), scores,
                 threads);
}

struct TopkLaunch {
  Tensor scores, lengths, indices;
  bool sorted;
};

void read_topk(Arguments& args, TopkLaunch& call) {
  args.read("scores", call.scores);
  args.read("lengths", call.lengths);
  args.read("indices", call.indices);
  args.read("sorted", call.sorted);
}

void run_topk(const Kernels& kernels, const TopkLaunch& call, int threads) {
  const Tensor& indices = call.indices;
  topk(kernels,
       {call.scores, call.lengths, indices.shape[1], call.sorted, indices.items<int32_t>()},
       threads);
}

void read_prolog(Arguments& args, PrologCall& call) {
  args.read("query", call.query);
  args.read("key", call.key);
  args.read("weights", call.weights);
  args.read("cos", call.cos);
  args.read("sin", call.sin);
  args.read("norm_weight", call.norm_weight);
  args.read("norm_bias", call.norm_bias);
  args.read("key_cache", call.key_cache);
  args.read("key_scale_cache", call.key_scale_cache);
  args.read("slots", call.slots);
  args.read("eps", call.eps);
  args.read("interleaved", call.interleaved);
  args.read("rope_last", call.rope_last);
  args.read("hadamard", call.hadamard);
  args.read("power_of_two", call.power_of_two);
  args.read("query_out", call.query_out);
  args.read("query_scale", call.query_scale);
  args.read("weights_out", call.weights_out);
}

const Binding kBindings[] = {
    {"indexer", read_indexer, run_indexer},
    {"topk", read_topk, run_topk},
    {"prolog", read_prolog, indexer_prolog},
};

}  // namespace
}  // namespace npu_ops
