"""Refuses an op whose tensors are not all on one card."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index")
# Arguments that an op reads on the host, or moves to the card itself.
MAY_BE_ON_HOST = {
    *((f"aten::{op}", "indices") for op in _INDEXING),
    *(("aten::_ctc_loss", name) for name in ("input_lengths", "target_lengths")),
    *((f"aten::_foreach_addc{op}", "scalars") for op in ("mul", "mul_", "div", "div_")),
    ("aten::bernoulli_", "p"),
}


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def refusal(schema: Any, arguments: Mapping[str, object]) -> str | None:
    if schema.name == "aten::copy_":
        return None
    places: dict[torch.device, str] = {}
    for declared in schema.arguments:
        name, value = declared.name, arguments[declared.name]
        if isinstance(value, torch.Generator):
            if value.device.type != "npu":
                return (
                    f"{schema.name}: {name}: expected an npu generator, got one on {value.device}"
                )
            if all(each.is_cpu for each in tensors_in(list(arguments.values()))):
                return f"{schema.name}: {name}: expected a cpu generator, got one on {value.device}"
        for tensor in tensors_in(value):
            is_number = tensor.ndim == 0 and not declared.is_write
            if not (tensor.is_cpu and (is_number or (schema.name, name) in MAY_BE_ON_HOST)):
                places.setdefault(tensor.device, name)
    if len(places) < 2:
        return None
    found = " and ".join(f"{name} on {device}" for device, name in places.items())
    return f"{schema.name}: Expected all tensors to be on the same device, but found {found}"
