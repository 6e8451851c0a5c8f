# mypy: disable-error-code="no-untyped-def, untyped-decorator, valid-type"
# ruff: noqa: ANN201
"""The compiled entry points. PyPTO reads their annotations, and allows none on the result.

A new size of a `_FREE` axis needs no new compilation. Without CANN they compile for the simulator.
"""

import pypto

from npu_ops.backends.pypto.kernels import indexer, quantise
from npu_ops.backends.pypto.kernels.scoring import Inputs
from npu_ops.ops.indexer.calls import Tiling

_FREE, _FIXED = pypto.DYNAMIC, pypto.STATIC
# The loop steps that get workspace, and so can run, at the same time.
_SCHEDULING = {"stitch_function_max_num": 128}


@pypto.frontend.jit(runtime_options=_SCHEDULING | {"ready_on_host_tensors": ["key_lens", "table"]})
def indexer_decode(
    query: pypto.Tensor([_FREE, _FIXED], pypto.DT_INT8),
    query_scale: pypto.Tensor([_FREE, _FIXED], pypto.DT_FP16),
    key: pypto.Tensor([_FREE, _FIXED], pypto.DT_INT8),
    key_scale: pypto.Tensor([_FREE, _FIXED], pypto.DT_FP16),
    weights: pypto.Tensor([_FREE, _FIXED], pypto.DT_FP16),
    key_lens: pypto.Tensor([_FREE], pypto.DT_INT32),
    table: pypto.Tensor([_FREE, _FREE], pypto.DT_INT32),
    indices: pypto.Tensor([_FREE, _FIXED, _FIXED], pypto.DT_INT32),
    tiling: Tiling,
):
    inputs = Inputs(query, query_scale, key, key_scale, weights, key_lens, table)
    indexer.decode(inputs, indices, tiling)


@pypto.frontend.jit(runtime_options=dict(_SCHEDULING))
def indexer_ragged(
    query: pypto.Tensor([_FREE, _FIXED], pypto.DT_INT8),
    query_scale: pypto.Tensor([_FREE, _FIXED], pypto.DT_FP16),
    key: pypto.Tensor([_FREE, _FIXED], pypto.DT_INT8),
    key_scale: pypto.Tensor([_FREE, _FIXED], pypto.DT_FP16),
    weights: pypto.Tensor([_FREE, _FIXED], pypto.DT_FP16),
    key_lens: pypto.Tensor([_FREE], pypto.DT_INT32),
    table: pypto.Tensor([_FREE, _FREE], pypto.DT_INT32),
    spans: pypto.Tensor([_FREE, _FIXED], pypto.DT_INT32),
    indices: pypto.Tensor([_FREE, _FIXED, _FIXED], pypto.DT_INT32),
    tiling: Tiling,
):
    inputs = Inputs(query, query_scale, key, key_scale, weights, key_lens, table)
    indexer.ragged(inputs, spans, indices, tiling)


@pypto.frontend.jit(runtime_options=dict(_SCHEDULING))
def quantise_rows(
    x: pypto.Tensor([_FREE, _FIXED]),
    codes: pypto.Tensor([_FREE, _FIXED], pypto.DT_INT8),
    scales: pypto.Tensor([_FREE, _FIXED], pypto.DT_FP32),
    ceiling: float,
):
    quantise.quantise_rows(x, codes, scales, ceiling)
