"""Where the parts of a row lie in other libraries' packed MLA caches."""

from typing import NamedTuple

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
