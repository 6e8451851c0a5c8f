"""The generated parts of the docs are current, and their generators tell the truth."""

import importlib
import json
import subprocess
import sys

import pytest

from npu_ops.backends import BACKENDS
from npu_ops.bench import SUITES
from npu_ops.bench.results import Figure, Result
from npu_ops.cli import main

from docgen import COMMAND, ROOT, measurements, pages, plot, support
from docgen.vendor_operators import OPERATORS

REFERENCE = ROOT / "docs/reference"


def test_no_generated_page_is_stale():
    stale = [x.name for x, text in pages.expected().items() if x.read_text("utf-8") != text]
    assert not stale, f"run `{COMMAND}`"


@pytest.mark.full
def test_generating_needs_no_optional_package_and_no_kernels():
    absent = "triton", "pypto", "transformers", "torch_npu", "matplotlib", "npu_ops._C"
    program = f"""import sys; sys.modules.update(dict.fromkeys({absent}))
from docgen import pages
assert all(path.read_text("utf-8") == text for path, text in pages.expected().items())"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT / "scripts", check=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_support_matrix_has_the_kernels_that_the_dispatcher_has(backend):
    if backend == "triton":
        pytest.importorskip("triton")
    loaded = {op: kernel.supports for op, kernel in BACKENDS[backend].kernels.items()}
    assert support.declared(backend) == loaded


def test_every_public_name_is_in_the_api_reference():
    sections = (REFERENCE / "api.md").read_text("utf-8").split("\n## `")[1:]
    sections = {section.partition("`")[0]: section for section in sections}
    for module in json.loads((ROOT / "tests/data/public_api.json").read_text()):
        for name in importlib.import_module(module).__all__:
            assert f"\n### `{name}`\n" in sections[module]


def test_every_vendor_operator_is_on_its_page():
    page = (REFERENCE / "vendor-operators.md").read_text("utf-8")
    for operator in OPERATORS.values():
        assert f"<!-- generated: vendor-operators {operator.namespace} -->" in page


def test_a_new_file_from_bench_reaches_the_tables_and_the_plot(monkeypatch, capsys, tmp_path):
    results = [
        Result("some case", [Figure("speedup", 4.0)], 0.002, "a slow rival", 0.008),
        Result("some case", [Figure("speedup", 0.5)], 0.002, "a fast rival", 0.001),
        Result("two threads", [Figure("speedup", 0.75)], 0.004, "ours, one thread", 0.003),
    ]
    monkeypatch.setitem(SUITES, "new_op", lambda seconds: iter(results))
    assert main(["bench", "new_op", "--backend", "cpu", "--json"]) == 0
    (tmp_path / "My-laptop.json").write_text(capsys.readouterr().out, "utf-8")
    monkeypatch.setattr(measurements, "FOLDER", tmp_path)

    def generated(words):
        return pages.fill(f"<!-- generated: {words} -->\nold\n<!-- end generated -->")

    row = "| some case | My laptop | 2 ms | a slow rival | 8 ms | 4x |"
    assert row in generated("other-results cpu")
    assert "[My laptop](results/My-laptop.json)" in generated("machines")
    assert [x for x in generated("slower").splitlines() if "new_op" in x] == [
        "| `new_op` | some case | My laptop | a fast rival | 0.5x |"
    ]
    assert plot.render().count("<circle") == 2  # one in the legend
