"""A batch's metadata in one call: which outputs a caller asks for, and their buffers."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from npu_ops import dispatch
from npu_ops._core import checks
from npu_ops._core.checks import Integers
from npu_ops._core.op import Sample, Sampler, samples
from npu_ops.ops.metadata import decoder_info_op, lengths, mask_config
from npu_ops.ops.metadata.calls import DecoderInfo
from npu_ops.ops.metadata.decoder_info_op import BIT, FIELDS
from npu_ops.ops.metadata.mask_config import MaskConfig
from npu_ops.ops.metadata.rotary_config import RotaryConfig

_ALWAYS = BIT["q_offsets"] | BIT["packed_mask_row_offsets"]
_PER_TOKEN = BIT["padding_offsets"] | BIT["tokens_info"]
_PADDING = _PER_TOKEN | BIT["padding_count"]
_PADDED = BIT["padding_offsets"] | BIT["padding_count"] | BIT["mask"]
_PER_ENCODER_TOKEN = BIT["encoder_padding_offsets"]
_BITS = tuple(BIT.values())

_REGISTERED: Any = decoder_info_op.build_decoder_info
_NO_MASK, _NO_ROTARY = mask_config.arguments_of(MaskConfig()), RotaryConfig(0)._rule


@dataclass(frozen=True, eq=False)
class AttentionScales:
    """The scales around an attention whose queries, keys and values are quantised.

    Attributes:
        dequant_qkv: float32 [1]: the scale of the queries, keys and values.
        quant_o: float32 [1]: the factor that quantises the output. Asks for `bmm2_scale`.
        bmm1: The softmax scale, normally head_dim ** -0.5. Asks for `bmm1_scale`.
    """

    dequant_qkv: Tensor
    quant_o: Tensor | None = None
    bmm1: float | None = None

    def __post_init__(self) -> None:
        checks.as_tensor("dequant_qkv", self.dequant_qkv)
        checks.as_optional_tensor("quant_o", self.quant_o)
        if self.bmm1 is not None:
            object.__setattr__(self, "bmm1", checks.as_real("bmm1", self.bmm1))


def build_decoder_info(
    q_lens: Integers | None,
    kv_lens: Integers | None = None,
    *,
    max_q_len: int | None = None,
    max_encoder_len: int | None = None,
    batch_size: int | None = None,
    num_tokens: int | None = None,
    num_encoder_tokens: int | None = None,
    mask: MaskConfig | None = None,
    rotary: RotaryConfig | None = None,
    attention_scales: AttentionScales | None = None,
    outputs: Collection[str] | None = None,
    out: DecoderInfo | None = None,
    backend: str | None = None,
) -> DecoderInfo:
    """Turn a batch's lengths into its offsets, mask, rotary frequencies and attention scales.

    Each argument asks for the outputs that it makes possible. Sizes that depend on the lengths'
    values are worked out on the CPU, and must be given on a device.

    Args:
        q_lens: [B]: each request's new tokens. None means `max_q_len` for all. Asks for `q_offsets`
            and `packed_mask_row_offsets` either way.
        kv_lens: [B]: its cached and new tokens, or its encoder's tokens. Asks for `kv_offsets`.
        max_q_len: The padded length. Asks for `padding_offsets`, `padding_count` and `tokens_info`.
        max_encoder_len: The padded length of `kv_lens`. Asks for `encoder_padding_offsets`.
        batch_size: B, where there are no lengths to tell it.
        num_tokens: The sum of `q_lens`. Asks for `tokens_info`.
        num_encoder_tokens: The sum of `kv_lens`. Asks for `encoder_padding_offsets`.
        mask: Asks for `mask`.
        rotary: Asks for `inv_freq`.
        attention_scales: Asks for `tile_counter`, `bmm1_scale` and `bmm2_scale`.
        outputs: Names of `DecoderInfo`'s fields, to ask for exactly those instead.
        out: Buffers, each of which asks for its field too. One may be longer on its first axis
            than the result, which is then its leading slice.
        backend: Forces a back end.

    Raises:
        ParametersInvalid: For a bad argument, or an output that lacks an input.
        BackendUnavailable: If a forced back end cannot serve the call.
    """
    max_q_len = checks.as_optional_size("max_q_len", max_q_len)
    max_encoder_len = checks.as_optional_size("max_encoder_len", max_encoder_len)
    num_tokens = checks.as_optional_size("num_tokens", num_tokens)
    num_encoder_tokens = checks.as_optional_size("num_encoder_tokens", num_encoder_tokens)

    wanted = _ALWAYS
    if kv_lens is not None:
        wanted |= BIT["kv_offsets"]
    if max_q_len is not None:
        wanted |= _PADDING
    if num_tokens is not None:
        wanted |= BIT["tokens_info"]
    if max_encoder_len is not None or num_encoder_tokens is not None:
        wanted |= _PER_ENCODER_TOKEN
    masking, rule, cache = _NO_MASK, _NO_ROTARY, None
    scales: tuple[Any, ...] = None, None, None
    if mask is not None:
        masking = mask_config.arguments_of(checks.as_instance("mask", mask, MaskConfig))
        wanted |= BIT["mask"]
    if rotary is not None and checks.as_instance("rotary", rotary, RotaryConfig)._rule.dim:
        rule, cache = rotary._rule, rotary.cache
        wanted |= BIT["inv_freq"]
    if attention_scales is not None:
        given = checks.as_instance("attention_scales", attention_scales, AttentionScales)
        scales = given.dequant_qkv, given.quant_o, given.bmm1
        wanted |= BIT["tile_counter"]
        wanted |= 0 if given.bmm1 is None else BIT["bmm1_scale"]
        wanted |= 0 if given.quant_o is None else BIT["bmm2_scale"]
    if outputs is not None:
        wanted = _named(outputs)
    buffered = 0 if out is None else _buffered(checks.as_instance("out", out, DecoderInfo))
    wanted |= buffered
    if mask is None and wanted & BIT["mask"]:
        checks.refuse("mask", "a MaskConfig, since the mask is asked for", None)

    others = cache, scales[0], *(out or ())
    queries, keys = lengths.as_lengths(q_lens, kv_lens, max_q_len, batch_size, others)
    if max_q_len is None and wanted & _PADDED:
        max_q_len = lengths.longest("max_q_len", "q_lens", queries)
    if num_tokens is None and wanted & _PER_TOKEN:
        if q_lens is None and max_q_len is not None:
            num_tokens = queries.shape[0] * max_q_len
        else:
            num_tokens = lengths.total("num_tokens", "q_lens", queries, max_q_len)
    if keys is not None and wanted & _PER_ENCODER_TOKEN:
        if max_encoder_len is None:
            max_encoder_len = lengths.longest("max_encoder_len", "kv_lens", keys)
        if num_encoder_tokens is None:
            name = "num_encoder_tokens"
            num_encoder_tokens = lengths.total(name, "kv_lens", keys, max_encoder_len)

    sizes = max_q_len, max_encoder_len, num_tokens, num_encoder_tokens
    # Each group is in the order of the op's signature. 17 keywords would add a tenth to the time.
    args: tuple[Any, ...] = *sizes, *masking.values(), *rule, cache, *scales
    backend, op = dispatch.as_backend_name(backend), _REGISTERED
    # New tensors come first, so that no buffer is written if their checks fail.
    fresh = wanted & ~buffered
    made = iter(op(queries, keys, fresh, *args, backend=backend) if fresh or out is None else ())
    if out is None:
        return DecoderInfo._make([next(made) if fresh & bit else None for bit in _BITS])
    buffers = _leading_slices(out, queries, num_tokens, num_encoder_tokens)
    op(queries, keys, buffered, *args, out=buffers, backend=backend)
    return DecoderInfo(*[next(made) if fresh & _BITS[i] else x for i, x in enumerate(buffers)])


def _named(outputs: Collection[str]) -> int:
    if not isinstance(outputs, list | tuple | set | frozenset):
        checks.refuse("outputs", "a list of names of DecoderInfo's fields", checks.shown(outputs))
    wanted = 0
    for name in outputs:
        wanted |= BIT[checks.as_choice("outputs", name, FIELDS)]
    return wanted


def _buffered(out: DecoderInfo) -> int:
    return sum([bit for bit, buffer in zip(_BITS, out, strict=True) if buffer is not None])


def _leading_slices(
    out: DecoderInfo, q_lens: Tensor, tokens: int | None, encoder_tokens: int | None
) -> list[Tensor | None]:
    """A buffer that is too short stays whole, for the op to refuse."""
    slices = []
    sizes = decoder_info_op.first_axes(q_lens.numel(), tokens, encoder_tokens)
    for name, buffer, length in zip(FIELDS, out, sizes, strict=True):
        if buffer is not None and checks.as_tensor(f"out.{name}", buffer).ndim:
            buffer = buffer if buffer.shape[0] == length else buffer[:length]
        slices.append(buffer)
    return slices


@samples(build_decoder_info)
def _samples(sampler: Sampler) -> Iterator[Sample]:
    sample, scale = lengths.sample_lengths(sampler), sampler.normal(1)
    sample |= {"num_tokens": int(sample["q_lens"].sum()), "batch_size": 4}
    sample |= {"num_encoder_tokens": int(sample["kv_lens"].sum()), "max_encoder_len": 300}
    yield sample | {"mask": MaskConfig(), "attention_scales": AttentionScales(scale, scale, 0.1)}
