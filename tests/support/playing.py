"""The plain stand-in as a chip with a CANN version, with no virtual device."""

from contextlib import contextmanager

from npu_ops import compat
from npu_ops.backends.ascend.chips import chip_for
from npu_ops.compat.torch_npu import _chip


@contextmanager
def playing(chip, cann):
    with compat.install(chip):
        _chip.current = chip_for(chip, cann)
        yield compat.torch_npu
