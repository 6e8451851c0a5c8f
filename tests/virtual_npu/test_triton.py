"""Triton kernels on npu tensors."""

import os
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.cann import extension

from npu_ops import compat


@triton.jit
def scaled(x, factor):
    return x * factor


@triton.jit
def axpy(x_ptr, y_ptr, factor, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offsets, offsets < count)
    y = tl.load(y_ptr + offsets, offsets < count)
    tl.store(y_ptr + offsets, scaled(x, factor) + y, offsets < count)


def launch_axpy(x, y, factor, block=32):
    def grid(meta):
        return (triton.cdiv(len(x), meta["BLOCK"]),)

    axpy[grid](x, y, factor, len(x), BLOCK=block, num_warps=4, multibuffer=True)


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("block", [32, 24])
def test_a_kernel_writes_a_view_in_place_and_rounds_to_nearest(dtype, block):
    x, y = random(70, dtype=dtype), random(100, dtype=dtype)
    on_card = y.npu()
    launch_axpy(x.npu(), on_card[5:75], 0.3, block)
    y[5:75] = x.float() * 0.3 + y[5:75]
    assert torch.equal(on_card.cpu(), y)


@triton.jit
def bfloat16_algebra(a_ptr, b_ptr, out_ptr, SIZE: tl.constexpr):
    line = tl.arange(0, SIZE)
    square = line[:, None] * SIZE + line[None, :]
    a, b = tl.load(a_ptr + square), tl.load(b_ptr + square)
    tl.store(out_ptr + square, tl.where(a > b, a * b, -a))
    tl.store(out_ptr + SIZE * SIZE + square, tl.dot(a, b))
    tl.store(out_ptr + 2 * SIZE * SIZE + line, a.sum(1))
    tl.store(out_ptr + 2 * SIZE * SIZE + SIZE + line, line.to(tl.bfloat16))


def test_bfloat16_is_computed_as_numbers_and_not_as_its_bits():
    a, b = random(2, 16, 16, dtype=torch.bfloat16)
    out = torch.empty(34, 16, device="npu")
    bfloat16_algebra[(1,)](a.npu(), b.npu(), out, 16)
    chosen, product, sums, line = out.cpu().split([16, 16, 1, 1])
    assert torch.equal(chosen, torch.where(a > b, a * b, -a).float())
    torch.testing.assert_close(product, a.float() @ b.float())
    torch.testing.assert_close(sums[0].bfloat16(), a.sum(1))
    assert line[0].tolist() == list(range(16))


@triton.jit
def shuffle(pointer, start):
    block = tl.load(pointer + tl.arange(0, 8))
    part = extension.extract_slice(block, (start,), (3,), (2,)) * extension.get_element(block, (2,))
    tl.store(pointer + tl.arange(0, 8), extension.insert_slice(block, part, (4,), (3,), (1,)))


def test_triton_ascends_slices():
    x = torch.arange(10, 18, device="npu")
    shuffle[(1,)](x, 1)
    assert x.tolist() == [10, 11, 12, 13, 11 * 12, 13 * 12, 15 * 12, 17]
    with pytest.raises(IndexError, match="elements 4 to 8 are outside a block of 8"):
        shuffle[(1,)](x, 4)
    with pytest.raises(AttributeError, match=r"does not emulate .*extension\.sync_block_all"):
        extension.sync_block_all  # noqa: B018


def test_a_graph_replays_a_kernel_on_its_buffers():
    x, y = torch.ones(40, device="npu"), torch.zeros(40, device="npu")
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        launch_axpy(x, y, 2.0)
    assert y.tolist() == [0] * 40
    graph.replay()
    x.fill_(5)
    graph.replay()
    assert y.tolist() == [12] * 40


def test_a_kernel_is_one_launch_and_no_synchronisation():
    x, y = torch.ones(100, device="npu"), torch.zeros(100, device="npu")
    with compat.trace() as counts:
        launch_axpy(x, y, 2.0)
    assert (counts.launches.total(), counts.synchronisations.total()) == (1, 0)


def test_a_host_tensor_is_refused():
    with pytest.raises(ValueError, match="axpy: x_ptr: expected an npu tensor, got cpu"):
        launch_axpy(torch.ones(4), torch.ones(4, device="npu"), 1.0)


def test_an_autotuned_kernel_runs_once():
    configs = [triton.Config({"BLOCK": block}) for block in (16, 64)]
    y = torch.zeros(16, device="npu")
    triton.autotune(configs, key=["count"])(axpy)[(1,)](torch.ones_like(y), y, 3.0, 16)
    assert y.tolist() == [3] * 16


def test_the_driver_describes_the_card():
    driver, card = triton.runtime.driver.active, torch.npu.get_device_properties(0)
    assert driver.get_current_target().backend == "npu"
    assert driver.utils.get_device_properties(0)["num_vectorcore"] == card.vector_core_num


@pytest.mark.parametrize(
    "program",
    [
        "compat.install(device=True); assert 'triton' not in sys.modules; import triton",
        "import triton; compat.install(device=True)",
    ],
    ids=["triton last", "triton first"],
)
def test_the_device_neither_imports_triton_nor_minds_the_order(program):
    check = "assert triton.runtime.driver.active.get_current_target().backend == 'npu'"
    command = [sys.executable, "-c", f"import sys; from npu_ops import compat; {program}; {check}"]
    plain = {name: x for name, x in os.environ.items() if name != "NPU_OPS_VIRTUAL_NPU"}
    subprocess.run(command, env=plain, check=True)


@triton.jit
def running_products(x_ptr, out_ptr, rows):
    line = tl.arange(0, 4)
    first = x_ptr + line
    last = tl.load(first)
    square = last * last
    for row in range(rows):
        this = tl.load(first + row * 4, mask=line < 4)
        tl.store(first, this)  # so the same load gives another value each time
        tl.store(out_ptr + row * 4 + line, tl.load(first) * last + square)
        last = this


def test_a_repeated_line_of_a_kernel_sees_each_new_value():
    x = torch.arange(2, 22, dtype=torch.int16).view(5, 4)
    out = torch.empty_like(x, device="npu")
    running_products[(1,)](x.npu(), out, 5)
    assert torch.equal(out.cpu(), x * x[[0, 0, 1, 2, 3]] + x[0] * x[0])


def test_another_release_of_triton_is_named(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    with pytest.warns(UserWarning, match=r"kernels of Triton 3\.9, not of Triton 3\.6\.0"):
        compat.device.triton.register()


@triton.jit
def clear_if_positive(pointer):
    line = tl.arange(0, 4)
    tl.store(pointer + line, 0.0, mask=(tl.load(pointer) > 0) & (line < 2))


def test_a_comparison_of_two_numbers_can_join_a_mask():
    x = torch.ones(4, device="npu")
    clear_if_positive[(1,)](x)
    assert x.tolist() == [0, 0, 1, 1]
