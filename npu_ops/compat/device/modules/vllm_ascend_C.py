"""vllm-ascend's extension. Importing it defines `torch.ops._C_ascend`."""

from npu_ops.compat.device import native, registration
from npu_ops.compat.device.modules import missing

# vllm-ascend looks these up as it starts, and a sparse-attention model never calls them.
_NOT_EMULATED = {
    "get_masked_input_and_mask": """(Tensor input, int org_vocab_start_index,
        int org_vocab_end_index, int num_org_vocab_padding, int added_vocab_start_index,
        int added_vocab_end_index) -> (Tensor masked_input, Tensor mask)""",
    "bgmv_expand": """(Tensor! x, Tensor! weight, Tensor! indices, Tensor! y, int slice_offset,
        int slice_size) -> Tensor""",
    "sgmv_expand": """(Tensor! x, Tensor! weight, Tensor! lora_indices, Tensor! seq_len, Tensor! y,
        int slice_offset, int slice_size) -> Tensor""",
    "device_print": "(str msg) -> ()",
    "device_print_tensor": "(Tensor tensor) -> ()",
}

_emulated, _library = registration.register("_C_ascend"), native.library("_C_ascend")
for _name, _signature in _NOT_EMULATED.items():
    if _name not in _emulated:
        _library.define(_name + _signature)
        _refuse = missing.not_emulated(f"torch.ops._C_ascend.{_name}")
        _library.impl(_name, _refuse, "CompositeExplicitAutograd")

__getattr__ = missing.attribute_finder(__name__)
