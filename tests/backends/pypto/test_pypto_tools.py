"""The checks on our PyPTO kernels can fail, and PyPTO leaves the caller's process alone."""

import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import npu_ops
from npu_ops import BackendUnavailable, LightningIndexerConfigs, testing
from npu_ops.backends.pypto import calculator, simulator
from npu_ops.backends.pypto.runtime import Launch

from support.inputs.indexer import assert_selects_as_oracle, prolog_inputs
from support.inputs.pypto import (
    SMALL,
    SMALL_SHAPE,
    assert_decodes,
    assert_prolog,
    decode_arguments,
    decode_problem,
    filled_caches,
)

pytestmark = pytest.mark.ascend
KERNELS = "npu_ops.backends.pypto.kernels"


def break_kernel(tmp_path, monkeypatch, file, right, wrong):
    copy = shutil.copytree(find_spec(KERNELS).submodule_search_locations[0], tmp_path / "broken")
    for path in copy.glob("*.py"):
        source = path.read_text().replace(KERNELS, "broken")
        assert path.stem != file or right in source
        path.write_text(source.replace(right, wrong) if path.stem == file else source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(simulator, "ENTRIES", "broken.entries")


@pytest.mark.parametrize(
    ("file", "right", "wrong"),
    [
        ("scoring", "ReLuType.RELU", "ReLuType.NO_RELU"),
        ("scoring", "inputs.table[request, entry + i]", "entry + i"),
        ("indexer", "(count - 1 - token - row)", "0 * token"),
        ("selection", "i * tile", "tile"),
    ],
)
def test_a_broken_kernel_is_caught(tmp_path, monkeypatch, file, right, wrong):
    break_kernel(tmp_path, monkeypatch, file, right, wrong)
    with pytest.raises(AssertionError, match=r"row \[\d\], column"):
        assert_decodes(*decode_problem([600, 20], 2, **SMALL_SHAPE), **SMALL)


def test_a_prolog_that_skips_no_slot_is_caught(tmp_path, monkeypatch):
    break_kernel(tmp_path, monkeypatch, "prolog", "[count, columns]", "[1, columns]")
    given = prolog_inputs(2, 1, 32, 8) | {"slots": torch.tensor([3, -1])}
    before = filled_caches(given)
    with pytest.raises(AssertionError, match="no slot names"):
        assert_prolog(given, before, npu_ops.indexer_prolog(**given, backend="pypto"))


@pytest.mark.parametrize(
    ("tile", "reason"),
    [
        (16384, r"BITSORT.*\[327680\] exceeds MEM_UB size \[196608\]"),
        (1 << 20, "configs.topk_tile"),
    ],
)
def test_a_tiling_that_overflows_a_buffer_is_refused(tile, reason):
    given = decode_arguments(*decode_problem([9], 1, page_size=1024))
    out, configs = torch.full((1, 1, 2048), 7).int(), LightningIndexerConfigs(topk_tile=tile)
    with pytest.raises(BackendUnavailable, match=reason):
        npu_ops.lightning_indexer_decode(**given, topk_res=out, configs=configs, backend="pypto")
    assert (out == 7).all()


def test_the_compiled_graph_computes_what_the_traced_one_does(monkeypatch):
    verdicts = []
    monkeypatch.setattr(
        simulator, "interpret", lambda x: verdicts.append(simulator.compare_compiled(x))
    )
    # Every tile has more than k keys, as the two graphs order the padding's ties differently.
    given = testing.decode_inputs(testing.indexer_inputs([65536 + 2500], 2, layout="TND"))
    npu_ops.lightning_indexer_decode(**given, backend="pypto")
    npu_ops.npu_dynamic_block_quant(torch.randn(1024, 128).bfloat16(), backend="pypto")
    given = prolog_inputs(9, 64, dtype=torch.bfloat16)
    given["slots"][2] = -1
    npu_ops.indexer_prolog(**given, backend="pypto")
    assert [set(each) for each in verdicts] == [{"PASS"}] * 3, verdicts


def test_the_body_in_a_users_graph(monkeypatch):
    requests, page_size = decode_problem([1100, 2], 3, **SMALL_SHAPE)
    given, indices = decode_arguments(requests, page_size), torch.zeros(6, 1, 40).int()
    given["idx_weight"] = -given["idx_weight"]
    monkeypatch.setattr(simulator, "ENTRIES", "users_graph")
    simulator.interpret(Launch("with_negated_weights", tuple(given.values()), (indices,), 40))
    assert_selects_as_oracle(indices, requests, "TND", rounding="ascend", rtol=1e-6)


def test_the_body_checks_its_arguments_and_leaves_logging_alone(tmp_path):
    program = """
import logging, pytest, torch, npu_ops
from npu_ops import testing
from npu_ops.backends.pypto.kernels import pypto
assert (logging.root.level, logging.root.handlers) == (logging.WARNING, [])

given = testing.decode_inputs(testing.indexer_inputs([9, 9], layout="TND"))
given["topk_res"] = torch.zeros(2, 1, 2048).int()
good = {name: pypto.from_torch(x) for name, x in given.items()}
by_head = "idx_query", "idx_query_scale", "idx_weight"
narrow = {name: pypto.from_torch(given[name][:, :8].clone()) for name in by_head}
for change, message in [
    ({"idx_weight": given["idx_weight"]}, "idx_weight: expected a pypto.Tensor"),
    ({"act_seq_key": pypto.from_torch(given["act_seq_key"].long())}, "DT_INT32, got DT_INT64"),
    ({"selected_count": 5}, r"topk_res: expected shape .2, 1, 5., got .2, 1, 2048."),
    ({"idx_query": pypto.from_torch(given["idx_query"], dynamic_axis=[1])}, "static N"),
    (narrow, "heads: .*got 8"),
]:
    with pytest.raises(npu_ops.ParametersInvalid, match=message):
        npu_ops.lightning_indexer_decode_compute(**good | change)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_a_run_leaves_no_files_and_does_not_import_pypto_here(tmp_path, monkeypatch):
    library = calculator.library()
    built = library.stat().st_mtime_ns
    monkeypatch.setenv("XDG_CACHE_HOME", str(library.parents[1]))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert npu_ops.npu_dynamic_quant(torch.ones(1, 2), backend="pypto")[0].tolist() == [[127, 127]]
    assert (list(tmp_path.iterdir()), library.stat().st_mtime_ns) == ([], built)
    assert "pypto" not in sys.modules


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BackendUnavailable, match=r"could not be built .*no-such-compiler"):
        npu_ops.npu_dynamic_quant(torch.ones(1, 2), backend="pypto")
    assert list(Path(tmp_path, "npu_ops").iterdir()) == []
