"""The "hccl" process group: gloo on loopback, which the C++ hands each tensor's host memory."""

from typing import Any

import torch.distributed as dist

from npu_ops.compat.device import torch_private

# torch keeps only the C++ half of a backend, and get_hccl_comm_name is in the Python half.
_backends: dict[str, "ProcessGroupHCCL"] = {}


class ProcessGroupHCCL(dist.ProcessGroupGloo):
    class Options:
        """torch_npu's settings for a group. They tune HCCL, and change no result."""

        def __init__(self) -> None:
            self.hccl_config: dict[str, Any] = {}
            self.is_high_priority_stream = False
            self.global_ranks_in_group: list[int] = []
            self.group_id = ""

    def __init__(self, group: Any, options: Options | None) -> None:
        gloo = torch_private.loopback_gloo_options(group.timeout)
        super().__init__(group.store, group.group_rank, group.group_size, gloo)
        self._name: str = group.group_id
        _backends[self._name] = self

    def get_hccl_comm_name(self, rankid: int, init_comm: bool = True) -> str:
        """The name by which an operator that communicates finds this group."""
        return self._name


def register() -> None:
    dist.Backend.register_backend("hccl", ProcessGroupHCCL, extended_api=True, devices=["npu"])
    vars(dist)["is_hccl_available"] = lambda: True


def group_named(name: str) -> dist.ProcessGroup:
    """The ranks behind a name from `get_hccl_comm_name`, as a group that takes CPU tensors."""
    if name not in _backends:
        raise RuntimeError(f"group: expected a name from get_hccl_comm_name, got {name!r}")
    return torch_private.group_on_the_cpu(_backends[name])
