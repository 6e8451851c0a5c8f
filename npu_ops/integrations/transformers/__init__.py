"""npu_ops in transformers' models."""

from npu_ops.errors import ParametersInvalid
from npu_ops.integrations.transformers.releases import check_release

try:
    from npu_ops.integrations.transformers.fp8 import load_fp8
    from npu_ops.integrations.transformers.latent_cache import LatentCache
    from npu_ops.integrations.transformers.model_cache import ModelCache
    from npu_ops.integrations.transformers.patching import patch, unpatch
    from npu_ops.integrations.transformers.v4.cache import CompressedCache
except ImportError as error:
    try:
        check_release()
    except ParametersInvalid as cause:
        raise ImportError(str(cause)) from error
    raise

__all__ = ["CompressedCache", "LatentCache", "ModelCache", "load_fp8", "patch", "unpatch"]
