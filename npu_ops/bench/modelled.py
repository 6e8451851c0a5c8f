"""Our PyPTO kernels in PyPTO's cost model, which computes nothing and is no device.

So each launch that is costed is also interpreted, and its result compared with the reference.
"""

from collections.abc import Callable, Iterator

import torch

import npu_ops
from npu_ops import testing
from npu_ops.backends.pypto import simulator
from npu_ops.bench.results import Figure, Result

# Requests, tokens a request, keys a request, and the target and aim.
DECODES: tuple[tuple[int, int, int, tuple[int, ...]], ...] = (
    (4, 2, 65536, (250_000, 220_000)),
    (1, 1, 131072, (200_000, 150_000)),
    (16, 1, 3000, ()),
)


def decode_suite() -> Iterator[Result]:
    for requests, tokens, keys, goal in DECODES:
        inputs = testing.indexer_inputs([keys] * requests, tokens, layout="TND")
        with simulator.costing() as costs:
            indices = npu_ops.lightning_indexer_decode(
                **testing.decode_inputs(inputs), backend="pypto"
            )
        scores = npu_ops.lightning_indexer_scores(**inputs, rounding="ascend", backend="reference")
        testing.assert_valid_selection(indices, scores)
        figure = Figure("modelled_cycles", costs[0].cycles, *goal)
        yield Result(f"{requests} x {tokens} tokens x {keys} keys", [figure])


def block_quant_suite() -> Iterator[Result]:
    x = torch.randn(1024, 7168, generator=torch.Generator().manual_seed(0)).bfloat16()
    with simulator.costing() as costs:
        actual = npu_ops.npu_dynamic_block_quant(x, backend="pypto")
    expected = npu_ops.npu_dynamic_block_quant(x, backend="reference")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    yield Result("int8, 1024 x 7168 in 1 x 128", [Figure("modelled_cycles", costs[0].cycles)])


SUITES: dict[str, Callable[[], Iterator[Result]]] = {
    "lightning_indexer_decode": decode_suite,
    "npu_dynamic_block_quant": block_quant_suite,
}
