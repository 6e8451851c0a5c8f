"""The tiling options of lightning_indexer_decode."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Annotated, Any

from npu_ops._core import checks
from npu_ops._core.annotations import Converter
from npu_ops.ops.indexer.calls import Tiling

_FIXPIPE_SCALE = 1 / 2048
_TUNED = Tiling()
_PASS_SETTINGS = ("cube_l1_reuse_setting", "vec_nbuffer_setting")
_LARGEST_SIZE = 1 << 20

Sizes = list[int] | None


@dataclass(kw_only=True)
class LightningIndexerConfigs:
    """The options of PyPTO's indexer kernel, under its names, with defaults tuned for ours.

    None of them changes a result. They steer the pypto back end; the others check them and then
    tile in their own way.
    """

    # Queries in a tile, and scores in a top-k tile.
    s1_tile: int = _TUNED.s1_tile
    topk_tile: int = _TUNED.topk_tile
    # Pairs for M, K and N: of query x key, and of the sum over heads.
    c1_tile: list[int] = field(default_factory=lambda: list(_TUNED.c1_tile))
    c2_tile: list[int] = field(default_factory=lambda: list(_TUNED.c2_tile))
    # What follows query x key. Only this value, or None for it, is accepted.
    extend_param: dict[str, Any] | None = field(
        default_factory=lambda: {"scale": _FIXPIPE_SCALE, "relu_type": "relu"}
    )
    # Options of PyPTO's graph passes.
    cube_l1_reuse_setting: dict[int, int] = field(
        default_factory=lambda: dict(_TUNED.cube_l1_reuse_setting)
    )
    vec_nbuffer_setting: dict[int, int] = field(
        default_factory=lambda: dict(_TUNED.vec_nbuffer_setting)
    )
    # Accepted and unused, as they are by PyPTO's own kernel.
    vec_merge_mode: int = 2
    mg_copy_in_upper_bound: int = 2 * 1024 * 1024
    pg_upper_bound: int = 131072


def as_unroll_list(name: str, sizes: Any) -> list[int]:
    _check_sizes(name, sizes)
    return [int(size) for size in sizes]


def flattened(name: str, configs: Any) -> tuple[Sizes, Sizes, Sizes]:
    """Return what a schema can hold: s1_tile, topk_tile, c1_tile and c2_tile end to end, and each
    pass setting as key, value, key, value. None stands for the default."""
    if configs is None:
        return None, None, None
    _check_configs(configs)
    tiles = [configs.s1_tile, configs.topk_tile, *configs.c1_tile, *configs.c2_tile]
    cube, vector = (_flat_setting(configs, setting) for setting in _PASS_SETTINGS)
    return [int(size) for size in tiles], cube, vector


UnrollList = Annotated[Sequence[int], Converter("int[]", as_unroll_list)]
Configs = Annotated[object, Converter("int[]?", flattened, expands_to=("tiles", *_PASS_SETTINGS))]


def as_tiling(unroll_list: Sequence[int] | None, tiles: Sizes, *settings: Sizes) -> Tiling:
    given: dict[str, Any] = {}
    if unroll_list is not None:
        given["unroll_list"] = tuple(as_unroll_list("unroll_list", unroll_list))
    if tiles is not None:
        _check_sizes("tiles", tiles, 14)
        given.update(s1_tile=tiles[0], topk_tile=tiles[1])
        given.update(c1_tile=tuple(tiles[2:8]), c2_tile=tuple(tiles[8:]))
    for name, flat in zip(_PASS_SETTINGS, settings, strict=True):
        if flat is not None:
            if len(flat) % 2:
                checks.refuse(name, "pairs of a key and a value", reprlib.repr(flat))
            given[name] = tuple(zip(flat[::2], flat[1::2], strict=True))
    return Tiling(**given)


def _check_configs(configs: Any) -> None:
    for name in ("s1_tile", "topk_tile", "c1_tile", "c2_tile", "extend_param"):
        if not hasattr(configs, name):
            expected = f"an object with the fields of LightningIndexerConfigs, {name} among them"
            checks.refuse("configs", expected, type(configs).__name__)
    for name in ("s1_tile", "topk_tile"):
        if not _is_size(size := getattr(configs, name)):
            checks.refuse(f"configs.{name}", f"1 to {_LARGEST_SIZE}", reprlib.repr(size))
    for name in ("c1_tile", "c2_tile"):
        _check_sizes(f"configs.{name}", getattr(configs, name), 6)
    if configs.extend_param is not None and not _is_scaled_relu(configs.extend_param):
        expected = "None or {'scale': 1 / 2048, 'relu_type': RELU}, as others change the result"
        checks.refuse("configs.extend_param", expected, repr(configs.extend_param))


def _flat_setting(configs: Any, name: str) -> Sizes:
    setting = getattr(configs, name, None)
    if setting is None:
        return None
    if not isinstance(setting, Mapping) or not all(
        _is_size(graph, least=-1) and _is_size(count) for graph, count in setting.items()
    ):
        expected = f"a dict from a subgraph's number, or -1 for all, to 1 to {_LARGEST_SIZE}"
        checks.refuse(f"configs.{name}", expected, reprlib.repr(setting))
    return [int(number) for pair in setting.items() for number in pair]


def _check_sizes(name: str, sizes: Any, count: int | None = None) -> None:
    listed = isinstance(sizes, list | tuple) and count in (None, len(sizes))
    if not listed or not all(_is_size(size) for size in sizes):
        expected = f"{count or 'a list of'} integers from 1 to {_LARGEST_SIZE}"
        checks.refuse(name, expected, reprlib.repr(sizes))


def _is_size(size: Any, least: int = 1) -> bool:
    return isinstance(size, int | Integral) and least <= int(size) <= _LARGEST_SIZE


def _is_scaled_relu(extend_param: object) -> bool:
    if not isinstance(extend_param, Mapping) or set(extend_param) != {"scale", "relu_type"}:
        return False
    # PyPTO's enum is known by its member's name, so that PyPTO need not be installed.
    scale, relu = extend_param["scale"], extend_param["relu_type"]
    name = relu if isinstance(relu, str) else getattr(relu, "name", "")
    return isinstance(scale, Real) and scale == _FIXPIPE_SCALE and name.lower() == "relu"
