"""A user's own PyPTO graph around lightning_indexer_decode_compute."""

import pypto
from pypto import DT_FP16, DT_INT8, DT_INT32, DYNAMIC, STATIC

import npu_ops


@pypto.frontend.jit(runtime_options={"stitch_function_max_num": 128})
def with_negated_weights(
    query: pypto.Tensor([DYNAMIC, STATIC, STATIC], DT_INT8),
    query_scale: pypto.Tensor([DYNAMIC, STATIC], DT_FP16),
    key: pypto.Tensor([DYNAMIC, STATIC, STATIC, STATIC], DT_INT8),
    key_scale: pypto.Tensor([DYNAMIC, STATIC, STATIC], DT_FP16),
    weights: pypto.Tensor([STATIC, STATIC], DT_FP16),
    key_lens: pypto.Tensor([STATIC], DT_INT32),
    table: pypto.Tensor([STATIC, DYNAMIC], DT_INT32),
    indices: pypto.Tensor([DYNAMIC, STATIC, STATIC], DT_INT32),
    k: int,
):
    pypto.set_vec_tile_shapes(8, 16)
    negated = weights * -1.0
    configs = npu_ops.LightningIndexerConfigs(topk_tile=128)
    npu_ops.lightning_indexer_decode_compute(
        query, query_scale, key, key_scale, negated, key_lens, table, indices, [2], configs, k
    )
