import json
import subprocess
import sys

import pytest
import torch

from npu_ops import dispatch
from npu_ops.backends import BACKENDS
from npu_ops.backends.cpu.extension import USABLE_ISAS
from npu_ops.bench import SUITES
from npu_ops.bench.results import Figure, Result
from npu_ops.cli import check, main

KERNELS = BACKENDS["cpu"].kernels


@pytest.mark.full
def test_info_as_a_module():
    command = [sys.executable, "-m", "npu_ops", "info"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for fact in (torch.__version__, USABLE_ISAS[0], *dispatch.NAMES, "plain PyTorch"):
        assert fact in output


def test_every_cpp_kernel_has_a_benchmark():
    # The statistics op runs sparse_attention's kernel.
    others = {"distributed", "patch", "patch_v4", "virtual_npu"}
    assert set(SUITES) - others == set(KERNELS) - {"sparse_attention_statistics"}


def test_check_passes_on_every_instruction_set(capsys):
    assert main(["check", "--backend", "cpu"]) == 0
    output, progress = capsys.readouterr()
    assert f"{len(KERNELS) * len(USABLE_ISAS)} ok, 0 failed" in output
    assert progress.startswith(f"Checking cpu ({USABLE_ISAS[0]})\n")


@pytest.mark.parametrize("op", KERNELS)
def test_check_fails_when_a_kernel_and_the_reference_differ(monkeypatch, capsys, op):
    kernels = BACKENDS["reference"].kernels
    name = "lightning_indexer_scores" if "lightning" in op else op
    real = kernels[name]

    def run_backwards(call):
        real.run(call)
        fields = "out", "query_out", "scales", "indices", "scores", "cache", "rows"
        outputs = (getattr(call, field, None) for field in fields)
        result = next(each for each in outputs if each is not None)
        if isinstance(result, tuple):
            result = next(each for each in result if each is not None)
        result.copy_(-result.double().flip(-1))

    monkeypatch.setitem(kernels, name, real._replace(run=run_backwards))
    monkeypatch.setattr(check, "OPS", [op])
    assert main(["check", "--backend", "cpu"]) == 1
    rows = [row for row in capsys.readouterr().out.splitlines() if row.startswith(f"| {op} ")]
    assert len(rows) == len(USABLE_ISAS)
    assert all("FAILED" in row for row in rows)


def test_bench_filters_by_op_and_prints_json(capsys):
    assert main(["bench", "TopK", "--backend", "CPU", "--json", "--seconds", "0"]) == 0
    output, progress = capsys.readouterr()
    assert progress.startswith("Timing topk, 1 of 1\n")
    report = json.loads(output)
    assert report["machine"]["instruction set"] == USABLE_ISAS[0]
    assert {result["op"] for result in report["results"]} == {"topk"}
    for result in report["results"]:
        assert result["figures"][0]["value"] == result["peer_seconds"] / result["seconds"]


def test_bench_table_marks_a_missed_target(monkeypatch, capsys):
    results = [
        Result("fast", [Figure("speedup", 2, 1.7), Figure("share_of_limit", 0.5, 0.75)], 0.002),
        Result("greedy", [Figure("bytes_per_key", 17, 16)]),
    ]
    monkeypatch.setitem(SUITES, "topk", lambda seconds: iter(results))
    assert main(["bench", "topk"]) == 0
    table = capsys.readouterr().out
    for cell in ("2 ms", "2x (1.7)", "50% (MISSES 75%)", "17 bytes a key (MISSES 16)"):
        assert cell in table


@pytest.mark.parametrize("arguments", [[], ["bench", "softmax"], ["bench", "--seconds", "nan"]])
def test_bad_commands(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: python -m npu_ops" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["info", "check", "bench"])
@pytest.mark.parametrize("variable", ["NPU_OPS_CPU_ISA", "NPU_OPS_BACKEND", "NPU_OPS_CHECK"])
def test_a_bad_setting_is_a_message_and_not_a_traceback(monkeypatch, capsys, command, variable):
    monkeypatch.setenv(variable, "mmx")
    assert main([command]) == 2
    assert f"{variable}: expected" in capsys.readouterr().err


@pytest.mark.parametrize("name", dispatch.NAMES)
def test_info_works_under_any_forced_back_end(monkeypatch, capsys, name):
    monkeypatch.setenv("NPU_OPS_BACKEND", name)
    assert main(["info"]) == 0
    [row] = [row for row in capsys.readouterr().out.splitlines() if row.startswith("| kv_attend")]
    assert name in row
