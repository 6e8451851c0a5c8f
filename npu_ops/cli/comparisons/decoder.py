from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import npu_ops
from npu_ops.cli.comparisons.target import Case, Cases, Target, check_equal

_Q_LENS, _KV_LENS = (130, 0, 1, 7), (130, 5, 300, 3)


def _check_decoder_info(target: Target, /) -> None:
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

    check_equal(build, (*map(torch.tensor, (_Q_LENS, _KV_LENS, [0.3])),), {}, target)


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
            check_equal, npu_ops.build_attention_mask, (q_lens,), case | {"max_q_len": 200}
        )


def _rotary_cases() -> Iterator[Case]:
    arguments = torch.tensor(_KV_LENS), 64
    for scaling in ("linear", "dynamic", "yarn", "llama3"):
        options = {"scaling": scaling, "scale": 4, "max_positions": 128}
        # Wide enough for a device that has no float64.
        yield partial(check_equal, npu_ops.rotary_inv_freq, arguments, options, rtol=5e-6)


CHECKS: dict[str, Cases] = {
    "build_decoder_info": lambda: iter([_check_decoder_info]),
    "build_attention_mask": _mask_cases,
    "rotary_inv_freq": _rotary_cases,
}
