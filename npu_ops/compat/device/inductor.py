"""torch.compile's default back end. It has no code for the card, so a graph runs op by op."""

from typing import Any

from npu_ops.compat.device import placement, torch_private


def register() -> None:
    inductor = torch_private.inductor_backend
    compile_natively = inductor.__call__

    def compile_graph(self: Any, module: Any, inputs: Any, **options: Any) -> Any:
        values = [node.meta.get("example_value") for node in module.graph.nodes]
        if any(each.device.type == "npu" for each in placement.tensors_in([inputs, values])):
            return torch_private.backend_named("aot_eager")(module, inputs)
        return compile_natively(self, module, inputs, **options)

    inductor.__call__ = compile_graph
