"""Each process has cards of its own here, so their memory cannot be shared."""

from npu_ops.compat.device.modules import missing

rebuild_npu_tensor = missing.not_emulated("torch_npu.multiprocessing.reductions.rebuild_npu_tensor")

__getattr__ = missing.attribute_finder(__name__)
