import pytest
import torch
import torch_npu

from npu_ops import ParametersInvalid, compat


def ones(*shape, dtype=torch.float32, device="npu"):
    return torch.ones(shape, dtype=dtype).to(device)


@pytest.mark.parametrize(
    ("mistake", "found"),
    [
        (lambda: ones(2) + torch.ones(2), "self on npu:0 and other on cpu"),
        (lambda: torch.ones(2) * ones(), "self on cpu and other on npu:0"),
        (lambda: torch.ones(()).add_(ones()), "self on cpu and other on npu:0"),
        (lambda: ones(2) + ones(2, device="npu:1"), "self on npu:0 and other on npu:1"),
        (lambda: torch.cat([ones(2), torch.ones(2)]), "tensors on npu:0 and tensors on cpu"),
        (lambda: ones(2).index_select(0, torch.tensor([0])), "self on npu:0 and index on cpu"),
        (lambda: torch.ones(2)[ones(1, dtype=torch.long)], "indices"),
        (lambda: torch.add(ones(2), 1, out=torch.empty(2)), "self on npu:0 and out on cpu"),
    ],
)
def test_tensors_on_two_devices(mistake, found):
    assert (ones(2) + ones(2)).tolist() == [2, 2]  # an accepted call must not cover for them
    for _ in range(2):
        with pytest.raises(RuntimeError, match=found):
            mistake()


def test_what_may_stay_on_the_host():
    x = torch.arange(4.0).npu()
    assert (x * torch.tensor(2.0)).tolist() == (torch.tensor(2.0) * x).tolist() == [0, 2, 4, 6]
    x[torch.tensor([0, 1])] = 7
    assert x[torch.tensor([1, 2])].tolist() == x[[1, 2]].tolist() == [7, 2]
    with compat.trace():
        assert x.copy_(3).add(1.5).tolist() == [4.5] * 4


def test_a_generator_on_the_wrong_device():
    with pytest.raises(RuntimeError, match="generator: expected an npu generator, got one on cpu"):
        torch.rand(2, device="npu", generator=torch.Generator())
    with pytest.raises(RuntimeError, match="generator: expected a cpu generator, got one on npu"):
        torch.rand(2, generator=torch.Generator("npu"))


def test_a_refusal_names_the_op_the_argument_and_the_chip_and_writes_nothing(chip):
    tensor, mask = ones(2, dtype=torch.uint8), ones(2, dtype=torch.bool)
    tensor.view(torch.int8).masked_fill_(mask, 1)
    with pytest.raises(RuntimeError, match=rf"masked_fill_.*self.*uint8.*{chip} with CANN 9\.1"):
        tensor.masked_fill_(mask, 5)
    assert tensor.tolist() == [1, 1]


def test_a_verdict_does_not_outlast_its_chip():
    with compat.install("A5", device=True):
        assert ones(1).to(torch.float8_e4m3fn).float().item() == 1
    with pytest.raises(RuntimeError, match=r"float8_e4m3fn.*A2"):
        ones(1).to(torch.float8_e4m3fn)


def test_a_verdict_depends_on_ranks_and_where_a_rule_says_so_on_shapes():
    ones(*[1] * 8).abs()
    with pytest.raises(RuntimeError, match="8"):
        ones(*[1] * 9).abs()
    wide, narrow = ones(2, 4, dtype=torch.int32), ones(2, 1, dtype=torch.int32)
    assert (wide >> narrow).sum() == 0
    with pytest.raises(RuntimeError, match="rshift"):
        narrow >> wide


def test_a_vendor_operator_raises_as_torch_npu_does():
    with pytest.raises(RuntimeError, match=r"npu::npu_dynamic_quant on A2.*dst_type") as caught:
        torch_npu.npu_dynamic_quant(ones(2, 8, dtype=torch.half), dst_type=torch.float8_e4m3fn)
    assert not isinstance(caught.value, ParametersInvalid)
    with pytest.raises(NotImplementedError, match="expected npu tensors, got cpu"):
        torch_npu.npu_dynamic_quant(torch.ones(2, 8).half())


def test_the_version_of_cann_matters():
    x = ones(2, 128, dtype=torch.half)
    with compat.install("A5", device=True), pytest.raises(RuntimeError, match=r"CANN 9\.1"):
        torch_npu.npu_dynamic_block_quant(x)
    with compat.install("A5", device=True, cann="9.2"):
        assert torch_npu.npu_dynamic_block_quant(x)[0].tolist() == [[127] * 128] * 2


@pytest.mark.parametrize("count", [3, 20 << 20])
def test_memory_that_was_never_written_is_poisoned(count):
    for dtype in (torch.float32, torch.bfloat16):
        assert torch.empty(count, dtype=dtype, device="npu")[:: count // 3].isnan().all()
    assert torch.empty(count, dtype=torch.int32, device="npu")[-1] == -1
    assert torch.empty(3, dtype=torch.bool, device="npu").view(torch.int8).tolist() == [1] * 3
    grown = ones(2).resize_(count)
    assert grown[[0, 1, 2, -1]].isnan().tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: ones(1, device="npu:2"),
        lambda: torch.zeros(1, device="npu:15"),
        lambda: torch.tril_indices(2, 2, device="npu:2"),
        lambda: torch.npu.set_device(2),
        lambda: torch.npu.Stream("npu:2"),
        lambda: torch.Generator("npu:2"),
        lambda: torch.npu.memory_allocated(2),
    ],
)
def test_a_card_that_is_not_there(mistake):
    with pytest.raises(RuntimeError, match=r"expected an index below 2.*--devices"):
        mistake()
    assert torch.npu.current_device() == 0
