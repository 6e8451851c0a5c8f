"""What the virtual NPU costs, against the same code on CPU tensors."""

import copy
import importlib.util
import multiprocessing
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_ops import compat
from npu_ops.bench.results import Figure, Result
from npu_ops.bench.timing import best_times

_CALLS, _NEW_TOKENS = 100, 16
_OPS: dict[str, Callable[[Tensor], object]] = {
    "x + x": lambda x: x + x,
    "x.mul_(1)": lambda x: x.mul_(1),
    "x @ x": lambda x: x @ x,
    "torch.cat([x, x])": lambda x: torch.cat([x, x]),
    "x.half()": lambda x: x.half(),
    "x.view(-1)": lambda x: x.view(-1),
}
_SMOLLM2: dict[str, Any] = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


def _repeat(op: Callable[[Tensor], object], x: Tensor) -> None:
    for _ in range(_CALLS):
        op(x)


def _ops(seconds: float) -> Iterator[Result]:
    for name, op in _OPS.items():
        works = {x: partial(_repeat, op, torch.ones(4, 4, device=x)) for x in ("npu", "cpu")}
        npu, cpu = (each / _CALLS for each in best_times(works, seconds / len(_OPS)).values())
        yield Result(name, [Figure("extra_microseconds", (npu - cpu) * 1e6, 10)], npu, "CPU", cpu)


def _generate(seconds: float) -> Result:
    import transformers

    model: Any = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SMOLLM2)).eval()
    options = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS, "pad_token_id": 0}
    works = {
        x: partial(copy.deepcopy(model).to(x).generate, torch.arange(1, 17)[None].to(x), **options)
        for x in ("npu", "cpu")
    }
    npu, cpu = best_times(works, seconds).values()
    work = f"generate, SmolLM2-135M's shape, {_NEW_TOKENS} tokens"
    return Result(work, [Figure("time_ratio", npu / cpu, 1.5)], npu, "CPU", cpu)


def _on_the_device(seconds: float) -> list[Result]:
    compat.install(device=True)
    torch.set_num_threads(1)
    has_transformers = importlib.util.find_spec("transformers") is not None
    return [*_ops(seconds), *([_generate(seconds)] if has_transformers else [])]


def _start_up(seconds: float) -> Result:
    commands = {"npu": ["-m", "npu_ops", "run", "-c", "pass"], "cpu": ["-c", "import torch"]}
    works = {
        name: partial(subprocess.run, [sys.executable, *words], check=True)
        for name, words in commands.items()
    }
    npu, cpu = best_times(works, seconds).values()
    return Result("start-up", [Figure("extra_seconds", npu - cpu, 1)], npu, "import torch", cpu)


def suite(seconds: float) -> Iterator[Result]:
    # In a process of its own, since the device cannot be taken away.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield from process.submit(_on_the_device, seconds).result()
    yield _start_up(seconds)
