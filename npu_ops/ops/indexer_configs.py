"""The tiling options of lightning_indexer_decode."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from npu_ops import checks

_FIXPIPE_SCALE = 1 / 2048


@dataclass(kw_only=True)
class LightningIndexerConfigs:
    """The options of PyPTO's indexer kernel, under its names and with its defaults.

    None of them changes a result. They describe tiles on an Ascend core, so the cpu and reference
    back ends check them and then tile in their own way.
    """

    # Queries in a tile, and scores in a top-k tile.
    s1_tile: int = 2
    topk_tile: int = 8192
    # Pairs for M, K and N: of query x key, and of the sum over heads.
    c1_tile: list[int] = field(default_factory=lambda: [64, 64, 128, 128, 128, 128])
    c2_tile: list[int] = field(default_factory=lambda: [128, 128, 64, 64, 128, 128])
    # What follows query x key. Only this value, or None for it, is accepted.
    extend_param: dict[str, Any] | None = field(
        default_factory=lambda: {"scale": _FIXPIPE_SCALE, "relu_type": "relu"}
    )
    # Options of PyPTO's graph passes.
    cube_l1_reuse_setting: dict[int, int] = field(default_factory=lambda: {0: 16})
    vec_nbuffer_setting: dict[int, int] = field(default_factory=lambda: {-1: 16})
    vec_merge_mode: int = 2
    mg_copy_in_upper_bound: int = 2 * 1024 * 1024
    pg_upper_bound: int = 131072


def check_tiling(unroll_list: object, configs: Any) -> None:
    if unroll_list is not None and not _are_sizes(unroll_list):
        checks.refuse("unroll_list", "a list of positive integers", reprlib.repr(unroll_list))
    if configs is None:
        return
    for name in ("s1_tile", "topk_tile", "c1_tile", "c2_tile", "extend_param"):
        if not hasattr(configs, name):
            expected = f"an object with the fields of LightningIndexerConfigs, {name} among them"
            checks.refuse("configs", expected, type(configs).__name__)
    for name in ("s1_tile", "topk_tile"):
        if not _are_sizes([size := getattr(configs, name)]):
            checks.refuse(f"configs.{name}", "a positive integer", reprlib.repr(size))
    for name in ("c1_tile", "c2_tile"):
        if not _are_sizes(sizes := getattr(configs, name)) or len(sizes) != 6:
            checks.refuse(f"configs.{name}", "6 positive integers", reprlib.repr(sizes))
    if configs.extend_param is not None and not _is_scaled_relu(configs.extend_param):
        expected = "None or {'scale': 1 / 2048, 'relu_type': RELU}, as others change the result"
        checks.refuse("configs.extend_param", expected, repr(configs.extend_param))


def _are_sizes(sizes: Any) -> bool:
    if not isinstance(sizes, list | tuple):
        return False
    return all(isinstance(size, int | Integral) and int(size) > 0 for size in sizes)


def _is_scaled_relu(extend_param: object) -> bool:
    if not isinstance(extend_param, Mapping) or set(extend_param) != {"scale", "relu_type"}:
        return False
    # PyPTO's enum is known by its member's name, so that PyPTO need not be installed.
    scale, relu = extend_param["scale"], extend_param["relu_type"]
    name = relu if isinstance(relu, str) else getattr(relu, "name", "")
    return isinstance(scale, Real) and scale == _FIXPIPE_SCALE and name.lower() == "relu"
