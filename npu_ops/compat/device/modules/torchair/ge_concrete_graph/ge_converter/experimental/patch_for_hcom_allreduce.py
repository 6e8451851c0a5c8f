"""On a card, importing this lets the graph engine take collectives. Eager ones are unchanged."""

from npu_ops.compat.device.modules import missing

__getattr__ = missing.attribute_finder(__name__)
