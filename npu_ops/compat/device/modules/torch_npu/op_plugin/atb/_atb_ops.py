"""Loads the operators of the vendor's ATB library."""

from npu_ops.compat.device.modules import missing


def _register_atb_extensions() -> None:
    """They were registered when the device started."""


__getattr__ = missing.attribute_finder(__name__)
