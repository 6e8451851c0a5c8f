"""Whether Triton can run here, and on what. Importing this does not import Triton."""

import functools
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy
import torch

from npu_ops.backends.triton import launch_cache

_LEAST_CAPABILITY = (8, 9)  # older GPUs have no fp8


class Gpu(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # for one program
    is_hopper: bool


@functools.cache
def unusable() -> str | None:
    asks_to_interpret = "TRITON_INTERPRET" in os.environ
    no_gpu = "there is no NVIDIA GPU; with TRITON_INTERPRET=1 it can be forced on CPU tensors"
    if not (_has_gpu() or asks_to_interpret):
        return no_gpu
    try:
        importlib.import_module("triton")
    except ImportError as error:
        return f"Triton does not import ({error}); the extra `triton` brings it"
    if simulator():
        return None
    if not _has_gpu():
        return no_gpu
    least = min(map(torch.cuda.get_device_capability, range(torch.cuda.device_count())))
    return None if least >= _LEAST_CAPABILITY else f"it needs compute capability 8.9, not {least}"


def _has_gpu() -> bool:
    return torch.cuda.is_available() and torch.version.hip is None


@functools.cache  # Triton reads the setting once too, as it defines each kernel
def simulator() -> str | None:
    return "interpreter" if importlib.import_module("triton").knobs.runtime.interpret else None


def detail() -> str:
    where = "its interpreter" if simulator() else torch.cuda.get_device_name()
    return f"Triton {importlib.import_module('triton').__version__}, on {where}"


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type == "cpu":
        return Gpu(4, 227 << 10, False)  # few, since the interpreter runs programs one by one
    properties: Any = torch.cuda.get_device_properties(device)
    sizes = properties.multi_processor_count, properties.shared_memory_per_block_optin
    return Gpu(*sizes, properties.major == 9)


def has_gluon(gpu: Gpu) -> bool:
    """Whether our Gluon kernels run. It is experimental, so other releases keep to plain Triton."""
    version = importlib.import_module("triton").__version__
    return gpu.is_hopper and version.startswith(("3.6.", "3.7.", "3.8.", "3.9."))


@contextmanager
def context(device: torch.device) -> Iterator[launch_cache.Recording]:
    # Triton launches on the current device. Its interpreter computes in NumPy, which warns.
    current = torch.cuda.device(device) if device.type == "cuda" else numpy.errstate(all="ignore")
    token = launch_cache.current.set(recording := launch_cache.Recording())
    try:
        with current, torch.no_grad():
            yield recording
    finally:
        launch_cache.current.reset(token)
