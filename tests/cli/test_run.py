"""`python -m npu_ops run`, as a user types it."""

import os
import subprocess
import sys

import pytest

from npu_ops import cli
from npu_ops.compat.device import build

DESCRIBE = "n = torch.npu; print(n.get_device_name(), n.utils.get_cann_version(), n.device_count())"


def python(*words, cwd=None, **variables):
    return subprocess.run(
        [sys.executable, *words],
        cwd=cwd,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )


def run(*words, **options):
    return python("-m", "npu_ops", "run", *words, **options)


SCRIPT = """\
import sys
print(sys.argv, repr(sys.path[0]), __name__, __spec__ and __spec__.name, globals().get("__file__"))
print(sys.modules["__main__"].__dict__ is globals(), "é")
def fail():
    raise KeyError(sys.argv[1])
fail()
"""


@pytest.mark.parametrize(
    "program",
    [
        ["my folder/script.py"],
        pytest.param(["-m", "my folder.script"], marks=pytest.mark.full),
        pytest.param(["-c", SCRIPT], marks=pytest.mark.full),
    ],
    ids=["script", "module", "code"],
)
def test_a_program_sees_and_shows_what_it_would_under_python(program, tmp_path):
    (tmp_path / "my folder").mkdir()
    (tmp_path / "my folder/script.py").write_text(SCRIPT, "utf-8-sig", newline="\r\n")
    words = *program, "--chip", "-h", "$(nope)", "--"
    build.library()
    ours, theirs = run("--chip=a3", *words, cwd=tmp_path), python(*words, cwd=tmp_path)
    assert (ours.returncode, ours.stdout) == (1, theirs.stdout)
    assert "KeyError: '--chip'" in ours.stderr
    assert ours.stderr == theirs.stderr or sys.version_info >= (3, 13)  # which quotes -c code


def test_the_exit_status_and_the_report():
    code = "import sys, torch\nx = torch.ones(2, device='npu')\nsys.exit(int(x.sum().item()) + 5)"
    done = run("--report", "-c", code)
    assert done.returncode == 7
    assert "Kernel launches: 3\n        2  <string>:3  sum" in done.stderr
    assert "Host synchronisations: 1\n        1  <string>:3  _local_scalar_dense" in done.stderr


CHILDREN = f"""\
import multiprocessing, subprocess, sys, torch

def describe():
    torch.ones(1, device="npu").sum()
    {DESCRIBE}
    sys.stdout.flush()

if __name__ == "__main__":
    describe()
    for method in ("fork", "spawn"):
        child = multiprocessing.get_context(method).Process(target=describe)
        child.start()
        child.join()
    for first in ("torch", "torch_npu", "npu_ops", "torch_npu.testing.testcase"):
        subprocess.run([sys.executable, "-c", f"import {{first}}, torch; {DESCRIBE}"])
"""


@pytest.mark.full
def test_children_inherit_the_device_even_beside_a_real_torch_npu(tmp_path):
    """On the vendor's images, torch loads torch_npu, whose import fails without a card."""
    (tmp_path / "site/torch_npu-2.13.0.dist-info").mkdir(parents=True)
    (tmp_path / "site/torch_npu-2.13.0.dist-info/METADATA").write_text("Name: torch_npu\n")
    (tmp_path / "site/torch_npu-2.13.0.dist-info/entry_points.txt").write_text(
        "[torch.backends]\ntorch_npu = torch_npu:_autoload\n"
    )
    (tmp_path / "site/torch_npu.py").write_text("raise ImportError('libascend_hal.so')")
    (tmp_path / "main.py").write_text(CHILDREN)
    path = os.pathsep.join([str(tmp_path / "site"), *sys.path])
    assert "libascend_hal.so" in python("-c", "import torch", PYTHONPATH=path).stderr
    options = "--chip", "A5", "--cann", "9.0", "--devices", "3"
    done = run(*options, tmp_path / "main.py", PYTHONPATH=path)
    assert done.stdout.splitlines() == ["Ascend950PR_9579 9.0.0 3"] * 7, done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--chip", "910", "x.py"], "--chip: invalid choice: '910' (choose from"),
        (["--cann", "8", "x.py"], "--cann: invalid choice: '8' (choose from"),
        (["missing.py"], "there is no script 'missing.py'; give a Python file"),
        ([], "expected a script, `-m module` or `-c code`"),
        (["-m"], "expected a script, `-m module` or `-c code`"),
        (["-u", "x.py"], "expected a script, `-m module` or `-c code`"),
    ],
)
def test_a_mistake_in_the_command(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["run", *words])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "variables", "message"),
    [
        (["--devices", "0"], {}, "devices: expected"),
        ([], {"CXX": "no-such-compiler"}, "'no-such-compiler' was not found; install one"),
        ([], {"CXX": "false"}, "false could not build the virtual NPU for torch"),
        ([], {"XDG_CACHE_HOME": os.devnull}, "set XDG_CACHE_HOME to a folder"),
    ],
)
def test_a_device_that_cannot_start(words, variables, message, tmp_path, monkeypatch, capsys):
    for name, value in {"XDG_CACHE_HOME": str(tmp_path), **variables}.items():
        monkeypatch.setenv(name, value)
    assert cli.main(["run", *words, "-c", "raise SystemExit(9)"]) == 2
    assert message in capsys.readouterr().err
    assert "torch_npu" not in sys.modules


@pytest.mark.full
def test_processes_that_start_together_build_once(tmp_path):
    """The compiler here only copies the library, slowly."""
    compiler = tmp_path / "compiler"
    compiler.write_text(f'#!/bin/bash\nsleep 4\ncp "{build.library()}" "${{@: -1}}"\n')
    compiler.chmod(0o755)
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "a cache"), "CXX": str(compiler)}
    code = "import torch; assert torch.ones(2).npu().sum() == 2"
    command = [sys.executable, "-m", "npu_ops", "run", "-c", code]
    started = [subprocess.Popen(command, env=variables, stderr=subprocess.PIPE) for _ in range(3)]
    said = b"".join(each.communicate()[1] for each in started)
    assert [each.returncode for each in started] == [0, 0, 0], said
    assert said.count(b"building the virtual NPU") == 1


def test_a_stand_in_gives_way_to_the_device():
    code = """
import torch
from npu_ops import compat
with compat.install("A3"):
    compat.install(device=True)
import torch_npu
codes, _ = torch.ops.npu.npu_dynamic_quant(torch.ones(1, 2).half().npu())
print(codes, torch_npu.npu.is_available())
"""
    done = python("-c", code)
    assert done.stdout == "tensor([[127, 127]], device='npu:0', dtype=torch.int8) True\n", (
        done.stderr
    )
