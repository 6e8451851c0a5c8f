"""The V4 layer's benchmark compares two steps that compute the same thing."""

import pytest
import torch

from npu_ops.bench import patched_v4


@pytest.mark.full
@torch.no_grad()
def test_the_plain_step_is_the_patched_one():
    model = patched_v4.one_layer(torch.float32, hidden_size=32, q_lora_rank=32, o_lora_rank=8)
    history, inputs = patched_v4.random_history(model, 4096), patched_v4.inputs_at(model, 4095, 1)
    ours = patched_v4.our_step(model, history, inputs, None)
    for step in patched_v4.plain_steps(model, history, inputs, with_int8=False).values():
        expected = step()
        assert (ours() - expected).norm() < 1e-4 * expected.norm()
