"""Hints to the vendor's graph compiler. They change no result, and do nothing in eager code."""

from contextlib import AbstractContextManager, nullcontext

from npu_ops.compat.device.modules import missing


def npu_stream_switch(
    stream_tag: str, stream_priority: int = 0, enable_inner_parallel: bool = True
) -> AbstractContextManager[None]:
    return nullcontext()


def npu_wait_tensor(self: object, dependency: object) -> object:
    return self


def super_kernel(scope: str, options: str = "") -> AbstractContextManager[None]:
    return nullcontext()


def limit_core_num(op_aicore_num: int, op_vectorcore_num: int) -> AbstractContextManager[None]:
    return nullcontext()


__getattr__ = missing.attribute_finder(__name__)
