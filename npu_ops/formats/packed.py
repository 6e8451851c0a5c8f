"""Where the parts of a row lie in other libraries' packed caches."""

from typing import NamedTuple

import torch

LATENT_BYTES, SCALE_BYTES, ROPE_BYTES = 512, 16, 128
ROW_BYTES = LATENT_BYTES + SCALE_BYTES + ROPE_BYTES


class Offsets(NamedTuple):
    """In bytes. The quantised latent comes first."""

    scales: int
    rope: int


MLA_OFFSETS = {
    "flashmla": Offsets(scales=LATENT_BYTES, rope=LATENT_BYTES + SCALE_BYTES),
    "ascend_mla": Offsets(scales=LATENT_BYTES + ROPE_BYTES, rope=LATENT_BYTES),
}


class PackedFormat(NamedTuple):
    """The bytes of a row that each part takes.

    Attributes:
        scales_last: A page holds all its rows without their scales, and then all their scales.
        value_dtype: None for 8-bit values, whose dtype follows the cache's.
    """

    row_bytes: int
    values: range
    scales: range
    rope: range | None
    scale_dtype: torch.dtype
    scales_last: bool = False
    value_dtype: torch.dtype | None = None


def _mla(offsets: Offsets) -> PackedFormat:
    scales = range(offsets.scales, offsets.scales + SCALE_BYTES)
    rope = range(offsets.rope, offsets.rope + ROPE_BYTES)
    return PackedFormat(ROW_BYTES, range(LATENT_BYTES), scales, rope, torch.float32)


_E8M0 = torch.float8_e8m0fnu
FORMATS = {
    "deepgemm_index": PackedFormat(132, range(128), range(128, 132), None, torch.float32, True),
    **{name: _mla(offsets) for name, offsets in MLA_OFFSETS.items()},
    "mxfp4_index": PackedFormat(68, range(64), range(64, 68), None, _E8M0, True, torch.uint8),
    "flashmla_v4": PackedFormat(584, range(448), range(576, 583), range(448, 576), _E8M0, True),
    "ascend_v4": PackedFormat(640, range(128, 576), range(576, 583), range(128), _E8M0),
}
