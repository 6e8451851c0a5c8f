"""The releases of transformers whose models and caches we know."""

import transformers

from npu_ops._core import checks

_SUPPORTED = ("5.26", "5.27")


def check_release() -> None:
    version = transformers.__version__
    if ".".join(version.split(".")[:2]) not in _SUPPORTED:
        checks.refuse("transformers", "release " + " or ".join(_SUPPORTED), version)
