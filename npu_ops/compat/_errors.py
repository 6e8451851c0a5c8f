"""Puts our ops' errors in the terms of the library whose function was called."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from npu_ops.errors import ParametersInvalid


@contextmanager
def renaming(names: Mapping[str, str], *phrases: tuple[str, str]) -> Iterator[None]:
    """Replace the name of the argument that an error starts with, and each (ours, theirs)."""
    try:
        yield
    except ParametersInvalid as error:
        message = re.sub(r"^\w+", lambda name: names.get(name[0], name[0]), str(error))
        for ours, theirs in phrases:
            message = message.replace(ours, theirs)
        raise ParametersInvalid(message) from None
