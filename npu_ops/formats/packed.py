"""Where the parts of a row lie in other libraries' packed caches."""

from typing import NamedTuple

import torch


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


_E8M0 = torch.float8_e8m0fnu
FORMATS = {
    "deepgemm_index": PackedFormat(132, range(128), range(128, 132), None, torch.float32, True),
    "flashmla": PackedFormat(656, range(512), range(512, 528), range(528, 656), torch.float32),
    "ascend_mla": PackedFormat(656, range(512), range(640, 656), range(512, 640), torch.float32),
    "mxfp4_index": PackedFormat(68, range(64), range(64, 68), None, _E8M0, True, torch.uint8),
    "flashmla_v4": PackedFormat(584, range(448), range(576, 583), range(448, 576), _E8M0, True),
    "ascend_v4": PackedFormat(640, range(128, 576), range(576, 583), range(128), _E8M0),
}
