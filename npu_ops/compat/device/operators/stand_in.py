"""The operators that the stand-in for torch_npu already has, with their schemas."""

from npu_ops.compat import torch_npu
from npu_ops.compat.device.operators.declaration import operator

_SOURCE = "op-plugin's page, and the operator's source in CANN."

operator(
    """npu::npu_lightning_indexer(Tensor query, Tensor key, Tensor weights, *,
    Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None,
    Tensor? block_table=None, str layout_query="BSND", str layout_key="BSND", int sparse_count=2048,
    int sparse_mode=3, int pre_tokens=9223372036854775807, int next_tokens=9223372036854775807,
    bool return_value=False) -> (Tensor, Tensor)""",
    modes="BSND and TND queries, with dense or paged keys, causal or unmasked.",
    source=_SOURCE,
)(torch_npu.npu_lightning_indexer)

operator(
    """npu::npu_quant_lightning_indexer(Tensor query, Tensor key, Tensor weights,
    Tensor query_dequant_scale, Tensor key_dequant_scale, int query_quant_mode, int key_quant_mode,
    *, Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None,
    Tensor? block_table=None, str layout_query="BSND", str layout_key="BSND", int sparse_count=2048,
    int sparse_mode=3, int pre_tokens=9223372036854775807, int next_tokens=9223372036854775807,
    int? query_dtype=None, int? key_dtype=None) -> Tensor""",
    modes="int8, fp8 and hifloat8, in every layout.",
    source=_SOURCE,
)(torch_npu.npu_quant_lightning_indexer)

operator(
    """npu::npu_sparse_flash_attention(Tensor query, Tensor key, Tensor? value,
    Tensor sparse_indices, float scale_value, *, Tensor? block_table=None,
    Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_kv=None,
    Tensor? query_rope=None, Tensor? key_rope=None, int sparse_block_size=1,
    str layout_query="BSND", str layout_kv="BSND", int sparse_mode=3,
    int pre_tokens=9223372036854775807, int next_tokens=9223372036854775807, int attention_mode=0,
    bool return_softmax_lse=False, Tensor? sinks=None) -> (Tensor, Tensor, Tensor)""",
    modes="Every layout and block size, with sinks and the softmax statistics.",
    source=_SOURCE,
)(torch_npu.npu_sparse_flash_attention)

operator(
    """npu::npu_kv_quant_sparse_flash_attention(Tensor query, Tensor key, Tensor value,
    Tensor sparse_indices, float scale_value, int key_quant_mode, int value_quant_mode, *,
    Tensor? key_dequant_scale=None, Tensor? value_dequant_scale=None, Tensor? block_table=None,
    Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_kv=None,
    int sparse_block_size=1, str layout_query="BSND", str layout_kv="BSND", int sparse_mode=3,
    int pre_tokens=9223372036854775807, int next_tokens=9223372036854775807, int attention_mode=0,
    int quant_scale_repo_mode=1, int tile_size=128, int rope_head_dim=64, int? key_dtype=None,
    int? value_dtype=None) -> Tensor""",
    modes="656-byte rows of int8, fp8 or hifloat8 codes, in every layout.",
    source=_SOURCE,
)(torch_npu.npu_kv_quant_sparse_flash_attention)

operator(
    """npu::npu_scatter_nd_update_(Tensor(a!) input, Tensor indices, Tensor updates)
    -> Tensor(a!)""",
    modes="Indices of any depth. An index of -1 is skipped.",
    source=_SOURCE,
)(torch_npu.npu_scatter_nd_update_)

operator(
    """npu::npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None,
    int? dst_type=None, str quant_mode="pertoken", float dst_type_max=0.0) -> (Tensor, Tensor)""",
    modes="int4, int8, fp8 and hifloat8, by token, channel or tensor, with smoothing by expert.",
    source=_SOURCE,
)(torch_npu.npu_dynamic_quant)

operator(
    """npu::npu_dynamic_block_quant(Tensor x, *, float min_scale=0.0, str round_mode="rint",
    int dst_type=1, int row_block_size=1, int col_block_size=128, float dst_type_max=0.0)
    -> (Tensor y, Tensor scale)""",
    modes="int8, fp8 and hifloat8, in every block size.",
    source=_SOURCE,
)(torch_npu.npu_dynamic_block_quant)
