"""torch_npu.npu, which is also torch.npu, on the virtual NPU."""

from typing import Any

from npu_ops.compat.device.modules import missing
from npu_ops.compat.device.modules.torch_npu.npu import amp, random, tensor_types, utils
from npu_ops.compat.device.modules.torch_npu.npu.amp import (
    get_amp_supported_dtype,
    get_autocast_dtype,
    is_autocast_enabled,
    set_autocast_dtype,
    set_autocast_enabled,
)
from npu_ops.compat.device.modules.torch_npu.npu.graphs import (
    NPUGraph,
    graph,
    graph_pool_handle,
    graph_task_group_begin,
    graph_task_group_end,
    graph_task_update_begin,
    graph_task_update_end,
    is_current_stream_capturing,
    make_graphed_callables,
)
from npu_ops.compat.device.modules.torch_npu.npu.markers import mstx
from npu_ops.compat.device.modules.torch_npu.npu.memory import (
    MemPool,
    NPUPluggableAllocator,
    change_current_allocator,
    empty_cache,
    get_per_process_memory_fraction,
    host_empty_cache,
    ipc_collect,
    max_memory_allocated,
    max_memory_cached,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_cached,
    memory_reserved,
    memory_snapshot,
    memory_stats,
    memory_summary,
    reset_accumulated_memory_stats,
    reset_max_memory_allocated,
    reset_max_memory_cached,
    reset_peak_memory_stats,
    set_per_process_memory_fraction,
    use_mem_pool,
)
from npu_ops.compat.device.modules.torch_npu.npu.options import (
    config,
    conv,
    get_sync_debug_mode,
    is_jit_compile_false,
    matmul,
    set_compile_mode,
    set_op_timeout_ms,
    set_option,
    set_sync_debug_mode,
)
from npu_ops.compat.device.modules.torch_npu.npu.random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from npu_ops.compat.device.modules.torch_npu.npu.streams import (
    Event,
    ExternalEvent,
    Stream,
    StreamContext,
    current_stream,
    default_stream,
    set_stream,
    stream,
)
from npu_ops.compat.device.modules.torch_npu.npu.utils import (
    can_device_access_peer,
    current_device,
    device,
    device_count,
    device_of,
    get_device_capability,
    get_device_name,
    get_device_properties,
    get_soc_version,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    set_device,
    synchronize,
)

__all__ = [
    "Event",
    "ExternalEvent",
    "MemPool",
    "NPUGraph",
    "NPUPluggableAllocator",
    "Stream",
    "StreamContext",
    "amp",
    "can_device_access_peer",
    "change_current_allocator",
    "config",
    "conv",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "device_of",
    "empty_cache",
    "get_amp_supported_dtype",
    "get_autocast_dtype",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "get_per_process_memory_fraction",
    "get_rng_state",
    "get_rng_state_all",
    "get_soc_version",
    "get_sync_debug_mode",
    "graph",
    "graph_pool_handle",
    "graph_task_group_begin",
    "graph_task_group_end",
    "graph_task_update_begin",
    "graph_task_update_end",
    "host_empty_cache",
    "init",
    "initial_seed",
    "ipc_collect",
    "is_autocast_enabled",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "is_jit_compile_false",
    "make_graphed_callables",
    "manual_seed",
    "manual_seed_all",
    "matmul",
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_snapshot",
    "memory_stats",
    "memory_summary",
    "mstx",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_memory_stats",
    "seed",
    "seed_all",
    "set_autocast_dtype",
    "set_autocast_enabled",
    "set_compile_mode",
    "set_device",
    "set_op_timeout_ms",
    "set_option",
    "set_per_process_memory_fraction",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "set_sync_debug_mode",
    "stream",
    "synchronize",
    "use_mem_pool",
    "utils",
]

globals().update(tensor_types.TENSOR_TYPES)
_find = missing.attribute_finder(__name__)


def _lazy_init() -> None:
    """Until it has called this, torch 2.10 does not pass synchronisations on."""


def _is_in_bad_fork() -> bool:
    """torch asks before it seeds the cards. A forked child keeps these."""
    return False


def __getattr__(name: str) -> Any:
    # The number of cards may grow.
    return random.default_generators() if name == "default_generators" else _find(name)
