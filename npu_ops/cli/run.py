"""Runs a script, a module or a command on the virtual NPU, as `python` would run it."""

import argparse
import builtins
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from npu_ops import compat
from npu_ops.backends.ascend.chips import CANN_VERSIONS, CHIPS
from npu_ops.compat import installation

_USAGE = "%(prog)s [options] (script.py | -m module | -c code) [args ...]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = _USAGE
    parser.add_argument("--chip", type=str.upper, choices=CHIPS, help="the default is A2")
    parser.add_argument("--cann", choices=CANN_VERSIONS, help="CANN's version; the default is 9.1")
    parser.add_argument("--devices", type=int, default=1, metavar="N", help="the number of cards")
    parser.add_argument(
        "--report",
        action="store_true",
        help="at the end, count launches, host synchronisations and slow ops for each line",
    )


def split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Part our options from the program and its own, which may have the same names."""
    end = 0
    while end < len(words) and words[end].startswith(("--", "-h")):
        if words[end] == "--":
            return [*words[:end]], [*words[end + 1 :]]
        end += 2 if words[end] in ("--chip", "--cann", "--devices") else 1
    return [*words[:end]], [*words[end:]]


def run(options: argparse.Namespace, program: list[str], refuse: Callable[[str], NoReturn]) -> int:
    kind = program[0][:2] if program and program[0].startswith("-") else ""
    if kind:
        program = [program[0][2:], *program[1:]] if program[0] != kind else program[1:]
    if kind not in ("", "-m", "-c") or not program:
        refuse("expected a script, `-m module` or `-c code` after the options")
    target, *arguments = program
    if not kind and not os.path.isfile(target):
        refuse(f"there is no script {target!r}; give a Python file, `-m module` or `-c code`")

    compat.install(options.chip, device=True, cann=options.cann, devices=options.devices)
    if options.report:
        installation.report_at_exit()

    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    sys.argv[:] = [kind or target, *arguments]
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = {"-m": os.getcwd(), "-c": "", "": str(Path(target).resolve().parent)}[kind]
    try:
        if kind == "-m":
            vars(runpy)["_run_module_as_main"](target)  # what `python -m` itself calls
        elif kind == "-c":
            exec(compile(target, "<string>", "exec", dont_inherit=True), vars(main))
        else:
            path = main.__file__ = os.path.abspath(target)
            main.__loader__ = SourceFileLoader("__main__", path)
            exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
    except Exception as error:
        theirs = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(theirs), theirs)
        return 1
    return 0
