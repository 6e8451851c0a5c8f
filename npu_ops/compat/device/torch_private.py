"""Every private torch name that the device uses, so that a new release has one place to break."""

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
import torch.utils._device
from torch import Tensor

_core: Any = torch._C

register_device_module: Callable[[str, object], None] = torch._register_device_module
schema_of: Callable[[str, str], Any] = _core._get_schema
backend_name: Callable[[], str] = _core._get_privateuse1_backend_name
no_torch_function: Callable[[], AbstractContextManager[None]] = _core.DisableTorchFunction
inductor_backend: Any = torch._TorchCompileInductorWrapper
device_context: Any = torch.utils._device.DeviceContext


def no_autocast() -> AbstractContextManager[None]:
    keys = _core.DispatchKeySet(_core.DispatchKey.AutocastPrivateUse1)
    guard: AbstractContextManager[None] = _core._ExcludeDispatchKeyGuard(keys)
    return guard


def print_tensors_through(fetch: Callable[[Tensor], Tensor]) -> None:
    """Make repr() format the values of `fetch(tensor)`."""
    printer: Any = torch._tensor_str
    format_values = printer._tensor_str
    printer._tensor_str = lambda tensor, indent: format_values(fetch(tensor), indent)


def loopback_gloo_options(timeout: object) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    options._timeout = timeout
    return options


def group_on_the_cpu(backend: Any) -> dist.ProcessGroup:
    """A group that gives CPU tensors to this gloo backend."""
    gloo = dist.ProcessGroup.BackendType.GLOO
    group = dist.ProcessGroup(_core._distributed_c10d.HashStore(), backend.rank(), backend.size())
    group._set_default_backend(gloo)
    group._register_backend(torch.device("cpu"), gloo, backend)
    return group


def list_factories() -> None:
    """torch lists them on first use, for its default device, and must not list our wrappers."""
    torch.utils._device._device_constructors()


def backend_named(name: str) -> Any:
    return importlib.import_module("torch._dynamo").lookup_backend(name)


def pattern_matcher() -> Any:
    return importlib.import_module("torch._inductor.pattern_matcher")


def traced_to_aten(compiler: Callable[..., Any], decompositions: Any) -> Callable[..., Any]:
    """A back end for torch.compile that gives `compiler` a functional graph of operators."""
    backend: Callable[..., Any] = importlib.import_module(
        "torch._dynamo.backends.common"
    ).aot_autograd(
        fw_compiler=compiler, decompositions=decompositions, keep_inference_input_mutations=True
    )
    return backend
