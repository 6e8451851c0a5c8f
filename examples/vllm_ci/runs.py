"""Starts infer.py on the virtual NPU in one of several modes, and watches its processes."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import checkpoints
import psutil
import torch
from oracle import TOLERANCE, Answer

STEPS = 16
_random = torch.Generator().manual_seed(0)
# vllm-ascend keeps 2048 keys, or 512 entries of 4 tokens, so a shorter prompt would pass with a
# broken indexer.
PROMPTS: list[list[int]] = [
    torch.randint(checkpoints.VOCABULARY, (length,), generator=_random).tolist()
    for length in (2600, 300, 17)
]
_OPTIONS = {
    "max_model_len": 4096,
    "max_num_batched_tokens": 1024,  # so the long prompt is prefilled in chunks
    "max_num_seqs": 4,
    "enforce_eager": True,
}
_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "RES_OPTIONS": "attempts:0",  # or torch's store asks the DNS server for its own name
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_DISABLE_COMPILE_CACHE": "1",  # vllm-ascend 0.23's graphs do not fit torch 2.13's cache
}
_GRAPHS = {"enforce_eager": False, "compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}}
# For V4, vllm-ascend makes a host tensor as large as each cache, only to read its strides.
_SMALL_CACHE = {"kv_cache_memory_bytes": 1 << 30}
_PATIENCE = 900  # seconds


class Mode(NamedTuple):
    options: Mapping[str, Any] = {}  # for vllm.LLM
    edit: Callable[[Path, Path], Path] | None = None
    family: str = "deepseek"
    tolerance: float = TOLERANCE


MODES = {
    "bfloat16": Mode(),
    "int8-caches": Mode(
        {"additional_config": {"enable_sparse_sfa_c8": True, "enable_sparse_li_c8": True}}
    ),
    "w8a8": Mode({"quantization": "ascend"}, checkpoints.with_int8_weights),
    "tensor-parallel": Mode({"tensor_parallel_size": 2}),
    "graphs": Mode(_GRAPHS),
    "mtp": Mode(
        {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}},
        checkpoints.with_draft_layer,
    ),
    "glm": Mode(family="glm"),
    "broken-indexer": Mode(edit=checkpoints.with_broken_indexer),
    "v4": Mode(_SMALL_CACHE, family="v4"),
    "v4-w8a8": Mode(
        _SMALL_CACHE | {"quantization": "ascend"}, checkpoints.with_int8_weights, "v4", 0.08
    ),
    "v4-graphs": Mode(_SMALL_CACHE | _GRAPHS, family="v4"),
    "v4-broken-indexer": Mode(_SMALL_CACHE, checkpoints.with_broken_indexer, "v4"),
}


class Result(NamedTuple):
    answers: list[Answer]
    log: str
    seconds: float
    peak_bytes: int  # of all its processes together
    addresses: set[str]  # that they were seen listening on, or connected to


def run(mode: Mode, model: Path, folder: Path) -> Result:
    """Generate from `model`, with `folder` for the run's files."""
    model = mode.edit(model, folder / "edited") if mode.edit else model
    options = {"model": str(model), **_OPTIONS, **mode.options}
    request, answers, log = folder / "request.json", folder / "answers.pt", folder / "log.txt"
    request.write_text(json.dumps({"options": options, "prompts": PROMPTS, "steps": STEPS}))
    cards = options.get("tensor_parallel_size", 1)
    command = [sys.executable, "-m", "npu_ops", "run", "--chip", "A2", "--devices", str(cards)]

    start = time.monotonic()
    with log.open("w") as file:
        process = psutil.Popen(
            [*command, Path(__file__).with_name("infer.py"), request, answers],
            env=os.environ | _ENVIRONMENT,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        peak, addresses = _watch(process, start + _PATIENCE)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its workers too
    text = log.read_text(errors="replace")
    if (status := process.wait()) != 0:
        raise RuntimeError(f"{text}\nvLLM ended with status {status}; its log is above")
    return Result(torch.load(answers), text, time.monotonic() - start, peak, addresses)


def _watch(process: Any, deadline: float) -> tuple[int, set[str]]:
    peak, addresses = 0, set[str]()
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(psutil.Error):  # one of them has just ended
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(each.memory_full_info().pss for each in family))
            sockets = [x for each in family for x in each.net_connections()]
            addresses |= {x.raddr.ip for x in sockets if x.raddr}
            addresses |= {x.laddr.ip for x in sockets if x.status == psutil.CONN_LISTEN}
        time.sleep(1)  # reading the memory maps is not cheap
    return peak, addresses
