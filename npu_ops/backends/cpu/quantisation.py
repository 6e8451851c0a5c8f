from npu_ops.backends.cpu.extension import Launched, launch
from npu_ops.backends.interface import readable
from npu_ops.formats.quantised import HIFLOAT8
from npu_ops.ops.quantisation.calls import AscendRule, DequantiseCall, QuantiseCall


def refusal(call: QuantiseCall | DequantiseCall) -> str | None:
    return "it has no hifloat8 kernel" if call.codes.dtype == HIFLOAT8 else None


def quantise(call: QuantiseCall) -> Launched | None:
    if call.x.numel() == 0:
        call.check_values()
        call.scales.detach().zero_()
        return None
    tensors = call.x, call.codes, call.scales, call.live_rows, call.smooth, call.group_ends
    rule, shared = call.rule, (*call.block, call.per_tensor)
    if isinstance(rule, AscendRule):
        return launch("ascend_quantise", call, tensors, (*shared, rule.largest_code, rule.ceiling))
    return launch("fastdeploy_quantise", call, tensors, (*shared, *rule))


def dequantise(call: DequantiseCall) -> Launched | None:
    if call.codes.numel() == 0:
        return None
    return launch("dequantise", call, (call.codes, readable(call.scales), call.out), call.block)
