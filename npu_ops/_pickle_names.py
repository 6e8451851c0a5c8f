"""Keeps the module names that released pickles give for the public classes."""

import sys

from npu_ops.ops.indexer.configs import LightningIndexerConfigs
from npu_ops.ops.kv_cache.packed_views import PackedViews
from npu_ops.ops.metadata.calls import DecoderInfo, RotaryRule
from npu_ops.ops.metadata.decoder_info import AttentionScales
from npu_ops.ops.metadata.mask_config import BlockSparse, MaskConfig
from npu_ops.ops.metadata.rotary_config import RotaryConfig

_RELEASED: dict[str, tuple[type, ...]] = {
    "npu_ops.backends.calls.decoder": (DecoderInfo, RotaryRule),
    "npu_ops.ops.decoder_info": (AttentionScales,),
    "npu_ops.ops.indexer_configs": (LightningIndexerConfigs,),
    "npu_ops.ops.mask_config": (BlockSparse, MaskConfig),
    "npu_ops.ops.packed_views": (PackedViews,),
    "npu_ops.ops.rotary_config": (RotaryConfig,),
}


def register() -> None:
    """New pickles use these names too, since torch's safe_globals matches a class by its name."""
    sys.modules["npu_ops.backends.calls"] = sys.modules["npu_ops.ops.metadata"]
    for name, classes in _RELEASED.items():
        sys.modules[name] = sys.modules[classes[0].__module__]
        for each in classes:
            each.__module__ = name
