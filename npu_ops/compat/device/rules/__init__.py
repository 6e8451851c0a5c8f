"""What an Ascend card refuses, waits for and runs slowly, among plain aten and c10d ops.

`op` is an overload's name, such as "aten::masked_fill_.Scalar". `arguments` maps the names in its
schema to their values, with defaults filled in. A tensor is on the card unless it is on the CPU.
"""

from npu_ops.compat.device.rules.lookup import reads_shapes, refusal, slow_paths, synchronisation

__all__ = ["reads_shapes", "refusal", "slow_paths", "synchronisation"]
