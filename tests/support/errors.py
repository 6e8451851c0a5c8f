"""Expects a refusal whose message has the given pieces, with ... between them."""

import re

import pytest

from npu_ops import ParametersInvalid


def refused(message):
    return pytest.raises(ParametersInvalid, match=".*".join(map(re.escape, message.split("..."))))
