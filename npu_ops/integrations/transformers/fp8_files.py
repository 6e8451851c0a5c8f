"""The tensors of a checkpoint in DeepSeek's fp8 layout, each read and dequantised on demand."""

import json
import re
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

import npu_ops
from npu_ops._core import checks

_INDEX, _ONLY_SHARD, _SCALE = "model.safetensors.index.json", "model.safetensors", "_scale_inv"
_CODES, _SCALES = ("F8_E4M3", "F8_E5M2"), ("F32", "BF16", "F16", "F8_E8M0")
_EXPERT = re.compile(r"(.*\.experts\.)(\d+)(\..*)")


class _Stored(NamedTuple):
    name: str
    shard: Path
    dtype: str
    shape: list[int]

    def read(self) -> Tensor:
        """The shard is mapped only while the result lives, so its pages do not pile up."""
        with safe_open(self.shard, "pt") as file:
            tensor: Tensor = file.get_tensor(self.name)
        return tensor


class Weight:
    """Stands for a tensor as safetensors' slices do, which transformers reads with `[...]`."""

    def __init__(
        self, values: _Stored, scales: _Stored | None, block: list[int], dtype: torch.dtype
    ) -> None:
        self._values, self._scales, self._block, self._dtype = values, scales, block, dtype

    def __getitem__(self, index: Any) -> Tensor:
        if self._scales is None:
            return self._values.read()[index].clone()
        sizes: dict[str, Any] = {"row_block_size": self._block[0], "col_block_size": self._block[1]}
        codes, scales = self._values.read(), self._scales.read()
        weight = npu_ops.block_dequant(codes, scales, dtype=self._dtype, **sizes)
        if not all(end.isfinite() for end in weight.aminmax()):
            got = f"NaN or infinity in {self._values.name}, of {self._values.shard.name}"
            refuse(f"weights that are finite in {self._dtype}", got)
        return weight[index]


def refuse(expected: str, got: str) -> NoReturn:
    checks.refuse("checkpoint", expected, got)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        refuse(f"a directory with a whole {path.name}", str(error))
    if not isinstance(content, dict):
        refuse(f"an object in {path.name}", type(content).__name__)
    return content


def weights_in(directory: Path, block: list[int], dtype: torch.dtype) -> dict[str, Weight]:
    """Check every shard's header, and return the state dict, with no scales left in it."""
    stored, weights = _headers(directory), {}
    for name, values in stored.items():
        if name.endswith(_SCALE):
            if name.removesuffix(_SCALE) not in stored:
                refuse(f"the weight that {name} scales", "none")
            continue
        scales = stored.get(name + _SCALE)
        if scales is not None:
            _check_pair(values, scales, block)
        elif values.dtype in _CODES:
            refuse(f"{name}{_SCALE}, since {name} is fp8", "none")
        weights[name] = Weight(values, scales, block, dtype)
    _check_experts(stored)
    return weights


def _check_experts(stored: dict[str, _Stored]) -> None:
    """transformers stacks whichever of a layer's experts it finds, so a gap would shift them."""
    layers: dict[str, tuple[set[int], dict[str, _Stored]]] = {}
    for name, each in stored.items():
        if (match := _EXPERT.fullmatch(name)) and not name.endswith(_SCALE):
            numbers, parts = layers.setdefault(match[1], (set(), {}))
            numbers.add(int(match[2]))
            parts.setdefault(match[3], each)
    for prefix, (numbers, parts) in layers.items():
        for number, (part, like) in product(range(len(numbers)), parts.items()):
            tensor = stored.get(name := f"{prefix}{number}{part}")
            if tensor is None or tensor.shape != like.shape:
                got = "none" if tensor is None else str(tensor.shape)
                refuse(f"{name}, like {like.name} of shape {like.shape}", got)


def _check_pair(codes: _Stored, scales: _Stored, block: list[int]) -> None:
    if codes.dtype not in _CODES or len(codes.shape) < 2 or 0 in codes.shape:
        refuse(f"an fp8 matrix in {codes.name}, which has scales", f"{codes.dtype} {codes.shape}")
    *leading, rows, columns = codes.shape
    grid = [*leading, -(-rows // block[0]), -(-columns // block[1])]
    if scales.dtype not in _SCALES or scales.shape != grid:
        expected = f"{grid} floats in {scales.name}, for {codes.shape} in blocks of {block}"
        refuse(expected, f"{scales.dtype} {scales.shape}")


def _headers(directory: Path) -> dict[str, _Stored]:
    if not (directory / _INDEX).exists() and (directory / _ONLY_SHARD).exists():
        return _header(directory / _ONLY_SHARD)
    places = read_json(directory / _INDEX).get("weight_map")
    if not isinstance(places, dict):
        refuse(f"a weight_map in {_INDEX}", "none")
    shards, stored = {}, {}
    for name, shard in places.items():
        if not isinstance(shard, str) or Path(shard).name != shard:
            refuse(f"the name of a file beside {_INDEX}, for {name}", repr(shard))
        if shard not in shards:
            shards[shard] = _header(directory / shard)
        if name not in shards[shard]:
            refuse(f"{name} in {shard}, as {_INDEX} says", "a shard without it")
        stored[name] = shards[shard][name]
    return stored


def _header(shard: Path) -> dict[str, _Stored]:
    try:
        with safe_open(shard, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            return {k: _Stored(k, shard, x.get_dtype(), x.get_shape()) for k, x in slices.items()}
    except (OSError, SafetensorError) as error:
        refuse(f"a whole {shard.name}", str(error))
