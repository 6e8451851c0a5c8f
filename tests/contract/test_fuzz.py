"""The fuzzers' first seeds. scripts/fuzz.sh runs many more, under sanitizers."""

from collections import Counter

import pytest

from fuzz import loader, ops

pytestmark = pytest.mark.full


def test_damaged_calls():
    outcomes = Counter(map(ops.run, range(600)))
    assert min(outcomes["refused"], outcomes["computed"]) > 200


def test_damaged_files():
    outcomes = Counter(map(loader.run, range(300)))
    assert min(outcomes["refused"], outcomes["loaded"]) > 10
