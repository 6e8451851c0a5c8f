"""Plain PyTorch on any device: each op's definition, and the last fallback."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from npu_ops._core.torch_private import no_autocast
from npu_ops.backends.interface import Backend


@contextmanager
def _context(device: torch.device) -> Iterator[None]:
    with torch.no_grad(), no_autocast():
        yield


BACKEND = Backend("reference", None, lambda: None, lambda: "plain PyTorch", context=_context)
