"""Compiles the device's C++ against the installed torch, once for each version of either."""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from npu_ops._progress import working
from npu_ops.errors import BackendUnavailable

SOURCES = Path(__file__).with_name("csrc")
_TORCH = Path(torch.__file__).parent


def cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "npu_ops"


def library() -> Path:
    flags = [
        *("-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *shlex.split(os.environ.get("NPU_OPS_DEVICE_CXXFLAGS", "")),
    ]
    build = flags, torch.__version__, torch.version.git_version, os.uname().machine
    digest = hashlib.sha256(repr(build).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    path = cache() / f"virtual-npu-{digest.hexdigest()[:16]}.so"
    if not path.exists():
        with writing(path) as draft:
            if not path.exists():  # another process may have built it while we waited
                _compile(flags, draft)
    return path


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yield a draft that then becomes `path`. One process writes at a time, and none sees half."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_name(f"{path.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            draft = path.with_name(f"{path.name}.draft")
            draft.unlink(missing_ok=True)
            yield draft
            if draft.exists():
                draft.replace(path)
    except OSError as error:
        raise BackendUnavailable(
            f"the virtual NPU cannot write to its cache ({error}); "
            "set XDG_CACHE_HOME to a folder that can be written"
        ) from error


def _compile(flags: list[str], target: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if shutil.which(compiler[0]) is None:
        raise BackendUnavailable(
            f"the virtual NPU is built on first use, and the compiler {compiler[0]!r} was not "
            "found; install one for C++20 (on Debian, `apt-get install g++`) or name one in CXX"
        )
    command = [
        *compiler,
        *flags,
        *("-isystem", str(_TORCH / "include"), str(SOURCES / "device.cpp")),
        *(f"-L{_TORCH / 'lib'}", "-ltorch_cpu", "-lc10", "-o", str(target)),
    ]
    with working("npu_ops: building the virtual NPU, once. This takes about 20 s."):
        done = subprocess.run(command, capture_output=True, errors="replace")
    if done.returncode != 0:
        raise BackendUnavailable(
            f"{compiler[0]} could not build the virtual NPU for torch {torch.__version__}; "
            f"CXX can name another compiler for C++20. It said:\n{done.stderr[-2000:]}"
        )
