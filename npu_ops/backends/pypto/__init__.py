"""Our tiled Ascend kernels. Forced on CPU tensors, they run in PyPTO's interpreter."""

from npu_ops.backends.interface import Backend, Kernel
from npu_ops.backends.pypto import indexer, launch
from npu_ops.backends.pypto import quantisation as quantise

_QUANTISE = Kernel(quantise.run, quantise.refusal)

BACKEND = Backend(
    name="pypto",
    device_type="npu",
    kernels={
        "lightning_indexer": Kernel(indexer.run_ragged, indexer.refusal),
        "lightning_indexer_decode": Kernel(indexer.run_decode, indexer.refusal),
        "npu_dynamic_block_quant": _QUANTISE,
        "npu_dynamic_quant": _QUANTISE,
        "fa_block_quant_preprocess": _QUANTISE,
    },
    unusable=launch.unusable,
    detail=lambda: f"our kernels, pypto {launch.VERSION}",
    simulator=lambda: "interpreter",
)
