"""For each op, its cases: functions that raise if a back end and the CPU reference differ."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import npu_ops
from npu_ops import testing
from npu_ops.layout import LAYOUTS
from npu_ops.ops import quant_inputs
from npu_ops.ops.indexer_inputs import DTYPES

_KEY_LENS, _TOP_K = (2500, 0, 131), 256
_Q_LENS, _KV_LENS = (130, 0, 1, 7), (130, 5, 300, 3)


class Target(NamedTuple):
    backend: str
    device: str

    @property
    def is_vendor(self) -> bool:
        """The vendor's kernels have their own rounding and order, and no rule for NaN."""
        return self.backend == "torch_npu"

    def run(self, op: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        def moved(value: Any) -> Any:
            return value.to(self.device) if isinstance(value, Tensor) else value

        options = {name: moved(value) for name, value in options.items()}
        results = op(*map(moved, arguments), **options, backend=self.backend)
        if isinstance(results, Tensor):
            return results.cpu()
        return [each.cpu() for each in results if each is not None]


Case = Callable[[Target], None]
_REFERENCE = Target("reference", "cpu")


def _indexer_inputs() -> Iterator[dict[str, Any]]:
    """V3.2's shape on pages and on dense keys, and an odd one, for each dtype and rounding."""
    kinds = [(dtype, "fp32") for dtype in DTYPES] + [(torch.int8, "ascend")]
    for seed, (dtype, rounding) in enumerate(kinds):
        dense = {"layout": LAYOUTS[seed % 3], "page_size": None}
        shapes: list[dict[str, Any]] = [{}, dense, dense | {"heads": 5, "head_dim": 37}]
        for shape in shapes:
            inputs = testing.indexer_inputs(_KEY_LENS, (2, 1, 3), dtype=dtype, seed=seed, **shape)
            yield inputs | {"rounding": rounding}


def _assert_selection(indices: Tensor, inputs: dict[str, Any], target: Target) -> None:
    scores = _REFERENCE.run(npu_ops.lightning_indexer_scores, **inputs)
    if target.is_vendor:
        testing.assert_valid_selection(indices, scores, sorted=False, rtol=1e-2)
    else:
        always_fp16 = target.backend == "pypto" and inputs["rounding"] == "fp32"
        testing.assert_valid_selection(indices, scores, rtol=2e-3 if always_fp16 else 1e-4)


def _check_indexer(inputs: dict[str, Any], target: Target) -> None:
    _assert_selection(target.run(npu_ops.lightning_indexer, **inputs, top_k=_TOP_K), inputs, target)


def _check_scores(inputs: dict[str, Any], target: Target) -> None:
    op = npu_ops.lightning_indexer_scores
    testing.assert_scores_close(target.run(op, **inputs), _REFERENCE.run(op, **inputs))


def _check_decode(key_lens: tuple[int, ...], tokens: int, target: Target) -> None:
    if target.backend == "cpu":  # long rows are for a device's tiles
        key_lens = tuple(min(keys, _KEY_LENS[0]) for keys in key_lens)
    inputs = testing.indexer_inputs(key_lens, tokens, layout="TND")
    indices = target.run(npu_ops.lightning_indexer_decode, **testing.decode_inputs(inputs))
    _assert_selection(indices, inputs | {"rounding": "ascend"}, target)


def _topk_cases() -> Iterator[Case]:
    distinct = torch.randn(3, 20_000, generator=torch.Generator().manual_seed(0))
    for scores in (distinct, distinct.round(), distinct.log(), distinct.bfloat16()):
        for in_order in (True, False):
            arguments = scores, _TOP_K, torch.tensor([20_000, 0, 100])
            yield partial(_check_equal, npu_ops.topk, arguments, {"sorted": in_order})


def _dequant_cases() -> Iterator[Case]:
    every_code = torch.arange(4 * 256).to(torch.uint8).view(4, 256)
    scales = torch.randn(2, 3, generator=torch.Generator().manual_seed(0))
    for code in _CODES:
        for dtype in quant_inputs.DTYPES:
            options = {"row_block_size": 3, "col_block_size": 100, "dtype": dtype}
            arguments = every_code.view(code), scales
            yield partial(_check_equal, npu_ops.block_dequant, arguments, options)


def _check_equal(
    op: Callable[..., Any],
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    target: Target,
    rtol: float = 0,
) -> None:
    actual, expected = (each.run(op, *arguments, **options) for each in (target, _REFERENCE))
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=0, equal_nan=True)


def _check_decoder_info(target: Target) -> None:
    def build(q_lens: Tensor, kv_lens: Tensor, scale: Tensor, backend: str) -> npu_ops.DecoderInfo:
        return npu_ops.build_decoder_info(
            q_lens,
            kv_lens,
            max_q_len=200,
            max_encoder_len=300,
            num_tokens=sum(_Q_LENS),
            num_encoder_tokens=sum(_KV_LENS),
            mask=npu_ops.MaskConfig(),
            attention_scales=npu_ops.AttentionScales(scale, scale, 0.1),
            backend=backend,
        )

    _check_equal(build, (*map(torch.tensor, (_Q_LENS, _KV_LENS, [0.3])),), {}, target)


def _mask_cases() -> Iterator[Case]:
    q_lens, kv_lens = torch.tensor(_Q_LENS), torch.tensor(_KV_LENS)
    over_keys = {"kv_lens": kv_lens, "max_kv_len": 300}
    pattern = npu_ops.BlockSparse(16, False, 2, 4, num_heads=3)
    cases: list[dict[str, Any]] = [
        {"mask_type": "padding", "dtype": torch.int32},
        {"mask_type": "causal", **over_keys},
        {"mask_type": "sliding_window", "window": 20, "dtype": torch.float16, **over_keys},
        {"mask_type": "bidirectional", "dtype": torch.float32},
        {"mask_type": "block_sparse", "block_sparse": pattern, **over_keys},
    ]
    for case in cases:
        yield partial(
            _check_equal, npu_ops.build_attention_mask, (q_lens,), case | {"max_q_len": 200}
        )


def _rotary_cases() -> Iterator[Case]:
    arguments = torch.tensor(_KV_LENS), 64
    for scaling in ("linear", "dynamic", "yarn", "llama3"):
        options = {"scaling": scaling, "scale": 4, "max_positions": 128}
        # Wide enough for a device that has no float64.
        yield partial(_check_equal, npu_ops.rotary_inv_freq, arguments, options, rtol=5e-6)


def _check_quantising(
    op: Callable[..., Any],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    options: dict[str, Any],
    target: Target,
) -> None:
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    x[..., 1, :] = 0
    if not target.is_vendor:
        x.view(-1)[:4] = torch.tensor([torch.nan, torch.inf, -0.0, 1e-30])
    (codes, scales), expected = (
        each.run(op, x.to(dtype), **options) for each in (target, _REFERENCE)
    )
    rtol = 1e-6 if target.is_vendor else 0
    torch.testing.assert_close(scales, expected[1], rtol=rtol, atol=0, equal_nan=True)
    # Neighbouring bytes are neighbouring values, except in hifloat8.
    steps = (codes.view(torch.int8).int() - expected[0].view(torch.int8).int()).abs()
    most_steps, most_share = (1, 0.01) if target.is_vendor else (0, 0)
    if steps.max() > most_steps or steps.bool().float().mean() > most_share:
        raise AssertionError(f"{int(steps.bool().sum())} codes differ, by up to {int(steps.max())}")


def _quantising(
    op: Callable[..., Any], shape: tuple[int, ...], *cases: dict[str, Any]
) -> dict[str, Callable[[], Iterator[Case]]]:
    def each_case() -> Iterator[Case]:
        for dtype in quant_inputs.DTYPES:
            yield from (partial(_check_quantising, op, shape, dtype, each) for each in cases)

    return {op.__name__: each_case}


_CODES = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)
_FORMATS = [{"dst_type": code} for code in _CODES]
_RANGES = [{"fine_grained_range": False}, {"fine_grained_range": True}, {"use_ue8m0": True}]
_DECODES = ((_KEY_LENS, 2), ((70_000, 1), 3))

CHECKS: dict[str, Callable[[], Iterator[Case]]] = {
    "lightning_indexer": lambda: (partial(_check_indexer, each) for each in _indexer_inputs()),
    "lightning_indexer_decode": lambda: (partial(_check_decode, *each) for each in _DECODES),
    "lightning_indexer_scores": lambda: (
        partial(_check_scores, each) for each in _indexer_inputs()
    ),
    "topk": _topk_cases,
    **_quantising(
        npu_ops.npu_dynamic_block_quant,
        (70, 300),
        *_FORMATS,
        {"row_block_size": 64, "min_scale": 50},
    ),
    **_quantising(npu_ops.npu_dynamic_quant, (2, 9, 300), *_FORMATS, {"quant_mode": "pertensor"}),
    **_quantising(
        npu_ops.fa_block_quant_preprocess,
        (1, 130, 2, 72),
        *_FORMATS,
        {"layout": "BSND"},
        {"block_size": 1, "dst_type": torch.int8},
    ),
    **_quantising(npu_ops.per_token_quant, (5, 500), *_RANGES),
    **_quantising(npu_ops.per_token_quant_padding, (5, 500), *_RANGES),
    **_quantising(npu_ops.masked_per_token_quant, (3, 5, 500), {"recv_expert_count": [5, 0, 2]}),
    "block_dequant": _dequant_cases,
    "build_decoder_info": lambda: iter([_check_decoder_info]),
    "build_attention_mask": _mask_cases,
    "rotary_inv_freq": _rotary_cases,
}
