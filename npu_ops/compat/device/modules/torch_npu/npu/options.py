"""Settings. Those that choose among a card's kernels are kept, and change no result here."""

import warnings
from collections.abc import Mapping
from types import SimpleNamespace

from npu_ops.compat.device import watchers

config = SimpleNamespace(allow_internal_format=False)
matmul = SimpleNamespace(allow_hf32=False, cube_math_type=None)
conv = SimpleNamespace(allow_hf32=True)
_compile_mode = SimpleNamespace(jit_compile=False)


def set_compile_mode(jit_compile: bool = False) -> None:
    _compile_mode.jit_compile = jit_compile


def is_jit_compile_false() -> bool:
    return not _compile_mode.jit_compile


def set_option(option: Mapping[str, object]) -> None:
    """CANN's compiler options. Nothing is compiled here."""


def set_op_timeout_ms(timeout: int) -> None:
    """Time is not modelled."""


class _SyncDebug(watchers.Watcher):
    MODES = ("default", "warn", "error")
    mode = 0

    def on_synchronisation(self, op: str, reason: str) -> None:
        message = f"called a synchronizing NPU operation: {op} ({reason})"
        if self.MODES[self.mode] == "error":
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=4)


_sync_debug = _SyncDebug()


def set_sync_debug_mode(debug_mode: int | str) -> None:
    modes = _SyncDebug.MODES
    if debug_mode not in (*modes, *range(len(modes))):
        raise RuntimeError(f"debug_mode: expected 0 to 2 or one of {modes}, got {debug_mode!r}")
    if _sync_debug.mode:
        watchers.remove(_sync_debug)
    _sync_debug.mode = modes.index(debug_mode) if isinstance(debug_mode, str) else debug_mode
    if _sync_debug.mode:
        watchers.add(_sync_debug)


def get_sync_debug_mode() -> int:
    return _sync_debug.mode
