"""npu_ops in transformers' models."""

from npu_ops.integrations.transformers.latent_cache import LatentCache
from npu_ops.integrations.transformers.model_cache import ModelCache
from npu_ops.integrations.transformers.patching import patch, unpatch

__all__ = ["LatentCache", "ModelCache", "patch", "unpatch"]
