"""Reads the environment variables that change what the ops do."""

import os
from collections.abc import Collection

from npu_ops._core import checks

_WORDS = dict.fromkeys(["", "false", "f", "no", "n", "off"], False)
_WORDS |= dict.fromkeys(["true", "t", "yes", "y", "on"], True)


def flag(variable: str) -> bool:
    text = os.environ.get(variable, "").strip()
    try:
        return _WORDS[text.lower()] if text.lower() in _WORDS else int(text) != 0
    except ValueError:
        checks.refuse(variable, "an integer, true or false", repr(text))


def choice(variable: str, choices: Collection[str]) -> str | None:
    text = os.environ.get(variable, "").strip()
    return checks.as_choice(variable, text, choices) if text else None
