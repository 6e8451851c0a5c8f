"""A card's memory statistics. Nothing is cached, so what is reserved is what is allocated."""

from typing import Any

import torch

from npu_ops.compat.device import native
from npu_ops.compat.device.modules import missing
from npu_ops.compat.device.modules.torch_npu.npu.utils import Device, index_of

MemPool = missing.not_emulated("torch_npu.npu.MemPool")
NPUPluggableAllocator = missing.not_emulated("torch_npu.npu.NPUPluggableAllocator")
change_current_allocator = missing.not_emulated("torch_npu.npu.change_current_allocator")
memory_snapshot = missing.not_emulated("torch_npu.npu.memory_snapshot")
use_mem_pool = missing.not_emulated("torch_npu.npu.use_mem_pool")

# Bound now, because vllm-ascend points torch.accelerator's functions at torch.npu's.
_stats = torch.accelerator.memory_stats
_reset_peaks = torch.accelerator.reset_peak_memory_stats
_reset_totals = torch.accelerator.reset_accumulated_memory_stats


def memory_stats(device: Device = None) -> dict[str, Any]:
    return _stats(index_of(device))


def memory_allocated(device: Device = None) -> int:
    return int(memory_stats(device)["allocated_bytes.all.current"])


def max_memory_allocated(device: Device = None) -> int:
    return int(memory_stats(device)["allocated_bytes.all.peak"])


def reset_peak_memory_stats(device: Device = None) -> None:
    _reset_peaks(index_of(device))


def reset_accumulated_memory_stats(device: Device = None) -> None:
    _reset_totals(index_of(device))


memory_reserved = memory_cached = memory_allocated
max_memory_reserved = max_memory_cached = max_memory_allocated
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """The card's free and total bytes."""
    total = native.chip().memory
    return max(total - memory_allocated(device), 0), total


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    now, peak = memory_allocated(device), max_memory_allocated(device)
    return f"npu:{index_of(device)}: {now} of {native.chip().memory} bytes allocated, peak {peak}"


def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    if not 0 <= fraction <= 1:
        raise ValueError(f"fraction: expected a number from 0 to 1, got {fraction}")
    native.controls.exchange_memory_limit(index_of(device), int(fraction * native.chip().memory))


def get_per_process_memory_fraction(device: Device = None) -> float:
    limit: int = native.controls.exchange_memory_limit(index_of(device), None)
    return limit / native.chip().memory


def empty_cache() -> None:
    """Freed memory goes back at once."""


host_empty_cache = ipc_collect = empty_cache

__getattr__ = missing.attribute_finder(__name__)
