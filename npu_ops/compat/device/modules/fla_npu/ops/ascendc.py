"""The operators of fla_npu, which code may import but not call."""

from npu_ops.compat.device.modules import missing

causal_conv1d_fn = missing.not_emulated("fla_npu.ops.ascendc.causal_conv1d_fn")
causal_conv1d_update = missing.not_emulated("fla_npu.ops.ascendc.causal_conv1d_update")
chunk_kda_fwd = missing.not_emulated("fla_npu.ops.ascendc.chunk_kda_fwd")
recurrent_gated_delta_rule = missing.not_emulated("fla_npu.ops.ascendc.recurrent_gated_delta_rule")
recurrent_kda = missing.not_emulated("fla_npu.ops.ascendc.recurrent_kda")

__getattr__ = missing.attribute_finder(__name__)
