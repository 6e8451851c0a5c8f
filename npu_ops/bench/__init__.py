"""The benchmarks behind `python -m npu_ops bench`. They hold the speed targets."""

from collections.abc import Callable, Iterator

from npu_ops.bench import attention as sparse
from npu_ops.bench import indexer, patched, sharded, topk, writers
from npu_ops.bench import kv_cache as cache
from npu_ops.bench import metadata as decoder
from npu_ops.bench import quantisation as quant
from npu_ops.bench.results import Result

# Each takes the seconds to spend on one comparison.
SUITES: dict[str, Callable[[float], Iterator[Result]]] = {
    "lightning_indexer": indexer.indexer_suite,
    "lightning_indexer_decode": indexer.decode_suite,
    "lightning_indexer_scores": indexer.scores_suite,
    "topk": topk.suite,
    **quant.SUITES,
    **decoder.SUITES,
    **cache.SUITES,
    "sparse_attention": sparse.attention_suite,
    **writers.SUITES,
    "distributed": sharded.suite,
    "patch": patched.suite,
}
