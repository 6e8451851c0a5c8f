"""load_fp8: a model from a checkpoint in DeepSeek's fp8 layout, without a GPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from npu_ops._core import checks
from npu_ops.cache.layout import FilePath, as_path
from npu_ops.formats.keys import FLOAT_DTYPES
from npu_ops.integrations.transformers.fp8_files import read_json, refuse, weights_in
from npu_ops.integrations.transformers.releases import check_release

_IN_TURN = "HF_DEACTIVATE_ASYNC_LOAD"


def load_fp8(
    checkpoint: FilePath, *, dtype: torch.dtype = torch.bfloat16, **options: Any
) -> PreTrainedModel:
    """Load a causal language model whose weights are fp8 with a scale for each block.

    transformers cannot dequantise a matrix whose last block is partial, as some of DeepSeek's are.
    Each weight is dequantised as it is read, so loading needs little more than the model's memory.

    Args:
        checkpoint: A directory with config.json, and safetensors files in which each fp8 `weight`
            has a `weight_scale_inv`.
        dtype: The model's: bfloat16, float16 or float32.
        options: As for `from_pretrained`, such as `device_map`, or values for the config.

    Raises:
        ParametersInvalid: For a file that is missing or damaged, or that does not fit the others.
    """
    check_release()
    checks.check_dtype("dtype", dtype, FLOAT_DTYPES)
    if not (directory := as_path("checkpoint", checkpoint)).is_dir():
        refuse("a directory", str(directory))
    described = read_json(directory / "config.json")
    weights = weights_in(directory, _block_size(described.pop("quantization_config", None)), dtype)
    model_class = _model_class(described.get("model_type"))
    config, options = model_class.config_class.from_dict(
        described, return_unused_kwargs=True, **options
    )
    options.setdefault("generation_config", _generation_config(directory, config))
    # transformers would fill a missing weight with random numbers, and only warn.
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
    with _reading_in_turn():
        loaded: tuple[PreTrainedModel, dict[str, Any]] = model_class.from_pretrained(
            None, config=config, state_dict=weights, dtype=dtype, **options
        )
    model, report = loaded
    for name, stored, wanted in sorted(report["mismatched_keys"]):
        refuse(f"{name} of shape {list(wanted)}, as config.json says", str(list(stored)))
    if missing := sorted(report["missing_keys"]):
        refuse("every weight of the model", f"{len(missing)} too few, such as {missing[0]}")
    model.name_or_path = model.config.name_or_path = str(directory)
    return model


@contextmanager
def _reading_in_turn() -> Iterator[None]:
    """transformers' threads read ahead without limit, and malloc keeps what they took."""
    was_set = _IN_TURN in os.environ
    os.environ.setdefault(_IN_TURN, "1")
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(_IN_TURN, None)


def _block_size(scheme: object) -> list[int]:
    if not isinstance(scheme, dict) or scheme.get("quant_method") != "fp8":
        refuse('a quantization_config whose quant_method is "fp8"', repr(scheme))
    block = scheme.get("weight_block_size", [128, 128])
    if not isinstance(block, list) or [type(x) is int and x > 0 for x in block] != [True, True]:
        refuse("two positive integers as weight_block_size", repr(block))
    return block


def _model_class(kind: object) -> Any:
    configs, models = transformers.CONFIG_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not isinstance(kind, str) or kind not in configs or configs[kind] not in models:
        refuse("the model_type of one of transformers' causal language models", repr(kind))
    return models[configs[kind]]


def _generation_config(directory: Path, config: Any) -> transformers.GenerationConfig:
    if (path := directory / "generation_config.json").exists():
        return transformers.GenerationConfig.from_dict(read_json(path))
    return transformers.GenerationConfig.from_model_config(config)
