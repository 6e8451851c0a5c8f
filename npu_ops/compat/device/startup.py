"""Starts the device. That cannot be undone, because torch cannot take a device type away again."""

import atexit
import os
import sys
from contextlib import ExitStack

import torch
from torch import Tensor

from npu_ops.backends.ascend.chips import Chip
from npu_ops.compat.device import (
    autocast,
    build,
    children,
    hccl,
    host_kernels,
    imports,
    inductor,
    launches,
    native,
    recurrent,
    registration,
    storage_format,
    store,
    torch_private,
    tracing,
    triton,
    watchers,
    wide_products,
)
from npu_ops.compat.device.modules import torch_npu
from npu_ops.errors import BackendUnavailable


def prepare() -> None:
    """Do all that can fail, and change nothing in this process."""
    if (taken := torch_private.backend_name()) != "privateuseone":
        raise BackendUnavailable(
            f"torch has room for one extra device type, and {taken!r} has taken it; start the "
            "program with `python -m npu_ops run`, or set TORCH_DEVICE_BACKEND_AUTOLOAD=0"
        )
    build.library()
    children.folder()


def start() -> None:
    native.load(build.library())
    for part in (launches, autocast, hccl, host_kernels, inductor, recurrent, store, wide_products):
        part.register()
    operators = {name: getattr(torch.ops.npu, name) for name in storage_format.register()}
    vars(torch_npu).update(operators | registration.register("npu"))
    vars(torch_npu.atb).update(registration.register("atb"))
    vars(torch_npu).update({k: v for k, v in vars(torch_npu.atb).items() if k.startswith("_npu")})

    imports.redirect()
    sys.modules["torch_npu"] = torch_npu
    torch_private.register_device_module("npu", torch_npu.npu)
    torch.utils.backend_registration.generate_methods_for_privateuse1_backend(for_storage=True)
    torch_private.print_tensors_through(_on_host)
    triton.register()
    # A capture and a trace would not see a backward pass on autograd's own thread.
    torch.autograd.set_multithreading_enabled(False)


def configure(chip: Chip, devices: int) -> None:
    native.configure(chip, devices)
    children.pass_on(chip, devices)


def report_at_exit(even_if_empty: bool) -> None:
    os.environ[children.REPORT_VARIABLE] = "1"
    tracer = ExitStack()
    counts = tracer.enter_context(tracing.trace())

    @atexit.register
    def report() -> None:
        tracer.close()
        if counts.launches or counts.synchronisations or even_if_empty:
            title = f"Virtual {native.chip().label}, process {os.getpid()}"
            print(f"\n{title}\n{counts}\n", end="", file=sys.stderr)


def _on_host(tensor: Tensor) -> Tensor:
    """torch's printer uses ops and dtypes that a card lacks."""
    if tensor.device.type != "npu":
        return tensor
    watchers.synchronised("printing a tensor")
    alias: Tensor = native.controls.host_alias(tensor.detach())
    return alias
