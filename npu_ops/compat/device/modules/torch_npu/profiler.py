"""torch_npu's profiler, on torch's own. It records the host's times, since there is no card's."""

import enum
from collections.abc import Callable, Iterable
from typing import Any

import torch.profiler

from npu_ops.compat.device.modules import missing

ProfilerAction = torch.profiler.ProfilerAction
schedule = torch.profiler.schedule
dynamic_profile = missing.not_emulated("torch_npu.profiler.dynamic_profile")
dynamic_profile.init = missing.not_emulated("torch_npu.profiler.dynamic_profile.init")
dynamic_profile.step = missing.not_emulated("torch_npu.profiler.dynamic_profile.step")

ProfilerActivity = enum.Enum("ProfilerActivity", "CPU NPU")
ProfilerLevel = enum.Enum("ProfilerLevel", "Level_none Level0 Level1 Level2")
ExportType = enum.Enum("ExportType", "Db Text")
HostSystem = enum.Enum("HostSystem", "CPU MEM DISK NETWORK OSRT NUMA")
AiCMetrics = enum.Enum(
    "AiCMetrics",
    "AiCoreNone ArithmeticUtilization L2Cache Memory MemoryAccess MemoryL0 MemoryUB "
    "PipeUtilization ResourceConflictRatio",
)


class _ExperimentalConfig:
    """Which of a card's counters to collect. There are none."""

    def __init__(self, *arguments: object, **options: object) -> None:
        pass


class profile(torch.profiler.profile):
    def __init__(
        self,
        *,
        activities: Iterable[object] | None = None,
        experimental_config: _ExperimentalConfig | None = None,
        **options: Any,
    ) -> None:
        super().__init__(activities=[torch.profiler.ProfilerActivity.CPU], **options)


def supported_activities() -> set[ProfilerActivity]:
    return set(ProfilerActivity)


def tensorboard_trace_handler(
    dir_name: str | None = None,
    worker_name: str | None = None,
    analyse_flag: bool = True,
    async_mode: bool = False,
) -> Callable[[profile], None]:
    handler: Callable[[profile], None]
    handler = torch.profiler.tensorboard_trace_handler(dir_name or ".", worker_name)
    return handler


__getattr__ = missing.attribute_finder(__name__)
