"""The driver through which code asks Triton about the card, as triton-ascend's answers it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from triton.backends import Backend, backends
from triton.backends.compiler import GPUTarget

from npu_ops.compat.device.modules import missing
from npu_ops.compat.device.modules.torch_npu.npu import streams, utils


class _Utils:
    def get_device_properties(self, device: utils.Device) -> dict[str, int]:
        card = utils.get_device_properties(device)
        cores = {"num_aicore": card.cube_core_num, "num_vectorcore": card.vector_core_num}
        return {"max_shared_mem": 1, **cores}  # the 1 is triton-ascend's own placeholder


class Driver:
    utils = _Utils()

    @classmethod
    def is_active(cls) -> bool:
        return True

    def get_current_target(self) -> Any:
        return GPUTarget("npu", utils.get_device_name(), 0)

    def get_current_device(self) -> int:
        return utils.current_device()

    def get_current_stream(self, device: int | None = None) -> int:
        return streams.current_stream(device).npu_stream

    def get_active_torch_device(self) -> torch.device:
        return torch.device("npu", utils.current_device())

    def get_benchmarker(self) -> Callable[..., list[float]]:
        return _tie

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the virtual NPU does not emulate {name} of Triton's driver")


def _tie(kernel_call: Callable[[], None], *, quantiles: Sequence[float]) -> list[float]:
    """Time is not modelled, so the autotuner takes its first configuration."""
    return [0.0 for _ in quantiles]


def attach() -> None:
    # Triton takes exactly one active driver, and a GPU's kernels need theirs.
    if not any(backend.driver.is_active() for backend in backends.values()):
        backends["ascend"] = Backend(missing.not_emulated("Triton's compiler for Ascend"), Driver)
