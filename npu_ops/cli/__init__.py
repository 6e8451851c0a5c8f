"""python -m npu_ops info | check | bench | run"""

import argparse
import math
import sys
from collections.abc import Sequence

from npu_ops._core import settings
from npu_ops.backends import BACKENDS
from npu_ops.backends.cpu import extension
from npu_ops.bench import SUITES
from npu_ops.cli import bench, check, info, run
from npu_ops.errors import BackendUnavailable, ParametersInvalid


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of seconds, got {text!r}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m npu_ops")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show versions, instruction sets and back ends")
    checking = commands.add_parser("check", help="compare every usable back end with the reference")
    which = checking.add_mutually_exclusive_group()
    which.add_argument(
        "--vendor",
        action="store_true",
        help="on a card, compare the virtual NPU's operators with the real ones instead",
    )
    which.add_argument(
        "--backend",
        type=str.lower,
        choices=BACKENDS,
        help="only this back end; with no device, pypto and triton then use their interpreters",
    )
    timing = commands.add_parser("bench", help="time the ops against PyTorch")
    timing.add_argument("op", nargs="?", type=str.lower, choices=SUITES, help="only this op")
    timing.add_argument(
        "--backend", type=str.lower, choices=bench.BACKENDS, help="only this back end"
    )
    timing.add_argument("--json", action="store_true", help="print JSON instead of a table")
    timing.add_argument(
        "--seconds",
        type=_seconds,
        default=2.0,
        help="time spent on each comparison; more steadies a busy machine (default: %(default)s)",
    )
    running = commands.add_parser(
        "run", help="run a program on the virtual NPU", allow_abbrev=False
    )
    run.add_arguments(running)
    running.set_defaults(refuse=running.error)
    return parser


def _check_settings() -> None:
    """A command may override a setting, but the user's own program would fail on it."""
    settings.choice("NPU_OPS_BACKEND", BACKENDS)
    settings.flag("NPU_OPS_CHECK")
    if extension.unusable() is None:
        extension.isa_name()


def parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Return our own arguments, and the program that follows those of `run`."""
    words, program = list(argv), list[str]()
    if words[:1] == ["run"]:
        words[1:], program = run.split(words[1:])
    return _parser().parse_args(words), program


def main(argv: Sequence[str] | None = None) -> int:
    arguments, program = parse(sys.argv[1:] if argv is None else argv)
    try:
        _check_settings()
        if arguments.command == "run":
            return run.run(arguments, program, arguments.refuse)
        if arguments.command == "info":
            return info.run()
        if arguments.command == "check" and arguments.vendor:
            from npu_ops.cli import vendor_check  # its samples would slow every command's start

            return vendor_check.run()
        if arguments.command == "check":
            return check.run(arguments.backend)
        return bench.run(arguments.op, arguments.backend, arguments.json, arguments.seconds)
    except (ParametersInvalid, BackendUnavailable) as error:  # from a setting
        print(f"error: {error}", file=sys.stderr)
        return 2
