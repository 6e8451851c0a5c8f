"""Builds the C++ library behind PyPTO's interpreter, once. PyPTO would do so in every process."""

import hashlib
import os
import shlex
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

import torch

from npu_ops._progress import working
from npu_ops.backends.pypto.runtime import VERSION
from npu_ops.errors import BackendUnavailable


def library() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "npu_ops"
    build = f"{VERSION} {torch.__version__} {torch.version.git_version} {os.uname().machine}"
    path = (
        cache.absolute() / f"pypto-calculator-{hashlib.sha256(build.encode()).hexdigest()[:16]}.so"
    )
    if not path.exists():
        try:
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as folder:
                _build(Path(folder, path.name)).replace(path)  # others see it whole or not at all
        except (OSError, subprocess.CalledProcessError) as error:
            reason = getattr(error, "stderr", None) or error
            message = f"PyPTO's interpreter could not be built in {cache}: {str(reason)[-1000:]}"
            raise BackendUnavailable(message) from error
    return path


def _build(target: Path) -> Path:
    libraries = Path(str(metadata.distribution("pypto").locate_file("pypto/lib")))
    source, torch_root = libraries / "calculator", Path(torch.__file__).parent
    headers = (
        source / "include",
        torch_root / "include",
        torch_root / "include/torch/csrc/api/include",
    )
    command = [
        *shlex.split(os.environ.get("CXX") or "c++"),
        # It only forwards to torch, so optimising it would gain nothing.
        *("-std=c++20", "-O0", "-w", "-shared", "-fPIC", "-D__DEVICE__"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-I{folder}" for folder in headers),
        *map(str, sorted(source.glob("src/*.cpp"))),
        *(f"-L{torch_root / 'lib'}", f"-L{libraries}", "-ltorch_cpu", "-lc10", "-lc_sec"),
        f"-o{target}",
    ]
    with working("npu_ops: building PyPTO's interpreter, once."):
        subprocess.run(command, check=True, capture_output=True, errors="replace")
    return target
