# mypy: disable-error-code="no-untyped-def, untyped-decorator, valid-type"
# ruff: noqa: ANN201
"""The compiled entry points. PyPTO reads their annotations, and allows none on the result.

A new size of a `_FREE` axis needs no new compilation. Without CANN they compile for the simulator.
"""

import inspect

import pypto

from npu_ops.backends.pypto.indexer.options import Rotating, Selecting
from npu_ops.backends.pypto.kernels import indexer, prolog, quantise
from npu_ops.backends.pypto.kernels.scoring import Inputs
from npu_ops.ops.indexer.calls import Tiling

_FREE, _FIXED = pypto.DYNAMIC, pypto.STATIC
# The loop steps that get workspace, and so can run, at the same time.
_SCHEDULING = {"stitch_function_max_num": 128}
# CANN 9.2's pypto would by default compile our Python helpers, which are written to be traced.
_TRACED = {"new_ir": False} if "new_ir" in inspect.signature(pypto.frontend.jit).parameters else {}


@pypto.frontend.jit(
    runtime_options=_SCHEDULING | {"ready_on_host_tensors": ["key_lens", "table"]}, **_TRACED
)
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


@pypto.frontend.jit(runtime_options=dict(_SCHEDULING), **_TRACED)
def indexer_ragged(
    query: pypto.Tensor([_FREE, _FIXED], pypto.DT_INT8),
    query_scale: pypto.Tensor([_FREE, _FIXED], pypto.DT_FP16),
    key: pypto.Tensor([_FREE, _FIXED], pypto.DT_INT8),
    key_scale: pypto.Tensor([_FREE, _FIXED]),
    weights: pypto.Tensor([_FREE, _FIXED], pypto.DT_FP16),
    key_lens: pypto.Tensor([_FREE], pypto.DT_INT32),
    table: pypto.Tensor([_FREE, _FREE], pypto.DT_INT32),
    spans: pypto.Tensor([_FREE, _FIXED], pypto.DT_INT32),
    ranges: pypto.Tensor([_FREE, _FIXED], pypto.DT_INT32),
    indices: pypto.Tensor([_FREE, _FIXED, _FIXED], pypto.DT_INT32),
    form: Selecting,
):
    inputs = Inputs(query, query_scale, key, key_scale, weights, key_lens, table)
    indexer.ragged(inputs, spans, ranges, indexer.Outputs(indices), form)


@pypto.frontend.jit(runtime_options=dict(_SCHEDULING), **_TRACED)
def indexer_scored(
    query: pypto.Tensor([_FREE, _FIXED], pypto.DT_INT8),
    query_scale: pypto.Tensor([_FREE, _FIXED], pypto.DT_FP16),
    key: pypto.Tensor([_FREE, _FIXED], pypto.DT_INT8),
    key_scale: pypto.Tensor([_FREE, _FIXED]),
    weights: pypto.Tensor([_FREE, _FIXED], pypto.DT_FP16),
    key_lens: pypto.Tensor([_FREE], pypto.DT_INT32),
    table: pypto.Tensor([_FREE, _FREE], pypto.DT_INT32),
    spans: pypto.Tensor([_FREE, _FIXED], pypto.DT_INT32),
    ranges: pypto.Tensor([_FREE, _FIXED], pypto.DT_INT32),
    factors: pypto.Tensor([_FREE, _FIXED], pypto.DT_FP32),
    indices: pypto.Tensor([_FREE, _FIXED, _FIXED], pypto.DT_INT32),
    scores: pypto.Tensor([_FREE, _FIXED, _FIXED], pypto.DT_FP32),
    form: Selecting,
):
    inputs = Inputs(query, query_scale, key, key_scale, weights, key_lens, table)
    indexer.ragged(inputs, spans, ranges, indexer.Outputs(indices, scores, factors), form)


@pypto.frontend.jit(runtime_options=dict(_SCHEDULING), **_TRACED)
def prolog_to_codes(
    query: pypto.Tensor([_FREE, _FIXED]),
    key: pypto.Tensor([_FREE, _FIXED]),
    weights: pypto.Tensor([_FREE, _FIXED]),
    cos: pypto.Tensor([_FREE, _FIXED]),
    sin: pypto.Tensor([_FREE, _FIXED]),
    norm_weight: pypto.Tensor([_FIXED, _FIXED]),
    norm_bias: pypto.Tensor([_FIXED, _FIXED]),
    signs: pypto.Tensor([_FIXED, _FIXED], pypto.DT_FP32),
    slots: pypto.Tensor([_FREE, _FIXED], pypto.DT_INT32),
    query_out: pypto.Tensor([_FREE, _FIXED]),
    weights_out: pypto.Tensor([_FREE, _FIXED], pypto.DT_FP32),
    key_cache: pypto.Tensor([_FREE, _FIXED]),
    key_scale_cache: pypto.Tensor([_FREE, _FIXED]),
    query_scale: pypto.Tensor([_FREE, _FIXED], pypto.DT_FP32),
    form: Rotating,
):
    inputs = prolog.Inputs(query, key, weights, cos, sin, norm_weight, norm_bias, signs, slots)
    outputs = prolog.Outputs(query_out, weights_out, key_cache, key_scale_cache, query_scale)
    prolog.prolog(inputs, outputs, form)


@pypto.frontend.jit(runtime_options=dict(_SCHEDULING), **_TRACED)
def prolog_to_floats(
    query: pypto.Tensor([_FREE, _FIXED]),
    key: pypto.Tensor([_FREE, _FIXED]),
    weights: pypto.Tensor([_FREE, _FIXED]),
    cos: pypto.Tensor([_FREE, _FIXED]),
    sin: pypto.Tensor([_FREE, _FIXED]),
    norm_weight: pypto.Tensor([_FIXED, _FIXED]),
    norm_bias: pypto.Tensor([_FIXED, _FIXED]),
    signs: pypto.Tensor([_FIXED, _FIXED], pypto.DT_FP32),
    slots: pypto.Tensor([_FREE, _FIXED], pypto.DT_INT32),
    query_out: pypto.Tensor([_FREE, _FIXED]),
    weights_out: pypto.Tensor([_FREE, _FIXED], pypto.DT_FP32),
    key_cache: pypto.Tensor([_FREE, _FIXED]),
    form: Rotating,
):
    inputs = prolog.Inputs(query, key, weights, cos, sin, norm_weight, norm_bias, signs, slots)
    outputs = prolog.Outputs(query_out, weights_out, key_cache)
    prolog.prolog(inputs, outputs, form)


@pypto.frontend.jit(runtime_options=dict(_SCHEDULING), **_TRACED)
def quantise_rows(
    x: pypto.Tensor([_FREE, _FIXED]),
    codes: pypto.Tensor([_FREE, _FIXED], pypto.DT_INT8),
    scales: pypto.Tensor([_FREE, _FIXED], pypto.DT_FP32),
    ceiling: float,
):
    quantise.quantise_rows(x, codes, scales, ceiling)
