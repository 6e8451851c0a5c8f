"""The benchmarks behind `python -m npu_ops bench`. They hold the speed targets."""

from collections.abc import Callable, Iterator

from npu_ops.bench import (
    attention,
    compressed_attention,
    compressor,
    indexer,
    kv_cache,
    metadata,
    patched,
    patched_v4,
    quantisation,
    sharded,
    topk,
    virtual_npu,
    writers,
)
from npu_ops.bench.results import Result

# Each takes the seconds to spend on one comparison.
SUITES: dict[str, Callable[[float], Iterator[Result]]] = {
    "lightning_indexer": indexer.indexer_suite,
    "lightning_indexer_decode": indexer.decode_suite,
    "lightning_indexer_scores": indexer.scores_suite,
    "topk": topk.suite,
    **quantisation.SUITES,
    **metadata.SUITES,
    **kv_cache.SUITES,
    "sparse_attention": attention.attention_suite,
    "compressed_attention": compressed_attention.suite,
    "compress": compressor.suite,
    **writers.SUITES,
    "distributed": sharded.suite,
    "patch": patched.suite,
    "patch_v4": patched_v4.suite,
    "virtual_npu": virtual_npu.suite,
}
