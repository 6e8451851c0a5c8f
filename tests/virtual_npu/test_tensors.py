import copy
import io
import pickle
import random
import threading
import warnings

import pytest
import safetensors.torch
import torch
from torch import nn

from npu_ops import compat


def test_the_ways_onto_a_card():
    host = torch.arange(4.0)
    with torch.device("npu:1"):
        by_default = torch.arange(4.0)
    made = {
        0: [host.npu(), host.to("npu"), host.to(0), torch.arange(4.0, device="npu")],
        1: [host.npu(1), host.npu("npu:1"), host.npu().to("npu:1"), by_default],
    }
    for index, tensors in made.items():
        for tensor in tensors:
            assert (tensor.is_npu, tensor.device) == (True, torch.device("npu", index))
            assert (tensor + tensor).device == tensor.device
            assert tensor.tolist() == [0, 1, 2, 3]
            assert tensor.data_ptr() != host.data_ptr()
    assert nn.Linear(2, 2).npu().weight.is_npu
    with pytest.raises(TypeError, match="npu:0"):
        host.npu().numpy()


def random_step(choose):
    """Returns a function of a pool of tensors. It holds all its choices, so it can run twice."""
    first, second, axis, count = (choose.randrange(1000) for _ in range(4))
    shape = [choose.randrange(5) for _ in range(choose.randrange(4))]

    def a(pool):
        return pool[first % len(pool)]

    def b(pool):
        return pool[second % len(pool)]

    def dim(pool):
        return axis % max(a(pool).ndim, 1)

    def resize(pool):
        storage = a(pool).untyped_storage()
        before = storage.nbytes()
        a(pool).resize_(shape)
        torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)[before:].zero_()

    return choose.choice(
        [
            lambda pool: a(pool).transpose(0, -1),
            lambda pool: a(pool)[count % 3 :: axis % 2 + 1],
            lambda pool: a(pool).select(dim(pool), count % 2),
            lambda pool: a(pool).unsqueeze(dim(pool)),
            lambda pool: a(pool).view(-1),
            lambda pool: a(pool).reshape(2, -1),
            lambda pool: a(pool).unfold(dim(pool), 2, 2),
            lambda pool: a(pool).diagonal(),
            lambda pool: a(pool).view(torch.int32).view(torch.float32),
            lambda pool: a(pool).detach(),
            lambda pool: a(pool).t_(),
            lambda pool: a(pool).add_(count % 7),
            lambda pool: a(pool).add_(a(pool)).remainder_(101),
            lambda pool: a(pool).sub_(b(pool).clone()),
            lambda pool: a(pool).masked_fill_(a(pool) > count % 20, -1),
            lambda pool: a(pool).index_put_((torch.tensor([count % 2]),), torch.tensor(3.0)),
            lambda pool: a(pool).zero_(),
            lambda pool: a(pool).copy_(b(pool).clone()),
            lambda pool: a(pool).copy_(b(pool).to("cpu", torch.int32)),
            lambda pool: a(pool).set_(b(pool)),
            lambda pool: a(pool).set_(),
            resize,
            lambda pool: torch.add(b(pool).clone(), 1, out=a(pool).resize_(0)),
            lambda pool: torch.cat([b(pool), b(pool)], out=a(pool).new_empty(0)),
            lambda pool: a(pool).clone(),
            lambda pool: a(pool).contiguous(),
            lambda pool: a(pool).half().float(),
            lambda pool: a(pool).sort(dim(pool)).values,
            lambda pool: a(pool).new_full(shape, count % 9),
        ]
    )


def state_of(pool):
    storages = [tensor.untyped_storage()._cdata for tensor in pool]
    return [
        (x.shape, x.stride(), x.storage_offset(), x._version, storages.index(storage), x.tolist())
        for x, storage in zip(pool, storages, strict=True)
    ]


@pytest.mark.parametrize("seed", range(60))
def test_random_views_writes_resizes_and_copies_match_the_cpu(seed):
    choose = random.Random(seed)
    pools = [[torch.arange(24.0, device=x).view(2, 3, 4).clone()] for x in ("cpu", "npu:1")]
    succeeded = 0
    for _ in range(120):
        step, outcomes = random_step(choose), []
        for pool in pools:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    result = step(pool)
            except (RuntimeError, IndexError, ValueError) as error:
                outcomes.append(type(error))
                continue
            outcomes.append([result is each for each in pool])
            if result is not None and not any(outcomes[-1]) and result.numel() < 200:
                pool[:] = [*pool[-7:], result]
        assert outcomes[0] == outcomes[1]
        assert state_of(pools[0]) == state_of(pools[1])
        assert {each.device for each in pools[1]} == {torch.device("npu:1")}
        succeeded += isinstance(outcomes[0], list)
    assert succeeded > 40


def test_an_output_that_grew_before_its_op_failed_is_still_usable():
    out, table = torch.ones(1).npu().resize_(0), torch.ones(4, 1000).npu()
    with pytest.raises(IndexError):
        torch.index_select(table, 0, torch.tensor([0, 9]).npu(), out=out)
    assert out.untyped_storage().nbytes() == 8000
    assert out.resize_(2000).fill_(2).sum() == 4000


def test_a_tensor_whose_storage_was_freed_is_refused():
    tensor = torch.ones(100).npu()
    tensor.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="needs 400 bytes, but its storage has 0"):
        tensor + 1
    tensor.untyped_storage().resize_(400)
    assert tensor.isnan().all()


def test_conjugates_and_slices_of_storages():
    tensor = torch.tensor([1 + 2j]).npu()
    assert tensor.conj().cpu().tolist() == [1 - 2j]
    assert tensor.conj().imag.tolist() == [-2]
    whole = torch.arange(8, dtype=torch.uint8).npu()
    part = whole.new_empty(0).set_(whole.untyped_storage()[2:4])
    part += 10
    assert whole.tolist() == [0, 1, 12, 13, 4, 5, 6, 7]


def test_dtypes_that_a_card_has_and_the_cpu_lacks():
    counts = torch.tensor([0, 2, 2], dtype=torch.int32).npu().histc(3, 0, 2)
    assert (counts.dtype, counts.tolist()) == (torch.int32, [1, 0, 2])
    mixed = nn.functional.linear(torch.tensor([[257.0]]).npu(), torch.ones(1, 1).bfloat16().npu())
    assert (mixed.dtype, mixed.item()) == (torch.float32, 257)
    codes = torch.tensor([0.5, -448]).to(torch.float8_e4m3fn).npu()
    with compat.install("A5"):
        assert codes.gather(0, torch.tensor([1, 0]).npu()).cpu().float().tolist() == [-448, 0.5]


def test_printing_shows_the_values_in_any_dtype():
    for dtype in (torch.bfloat16, torch.uint8, torch.float8_e4m3fn):
        host = torch.arange(3).to(dtype)
        assert repr(host.npu()) == repr(host).replace("], ", "], device='npu:0', ")


def test_a_cast_to_float64_gives_float32_as_torch_npu_does():
    torch.set_warn_always(True)
    try:
        with pytest.warns(UserWarning, match="gives float32"):
            assert torch.ones(1).half().npu().double().dtype == torch.float32
    finally:
        torch.set_warn_always(False)
    assert torch.ones(1).double().npu().dtype == torch.float64


def test_saving_and_copying_keep_the_card_and_the_sharing(tmp_path):
    whole = torch.arange(6.0, device="npu:1")
    file = io.BytesIO()
    torch.save([whole, whole[2:]], file)
    for base, view in (torch.load(io.BytesIO(file.getvalue())), copy.deepcopy([whole, whole[2:]])):
        base += 1
        assert (view.device, view.tolist()) == (whole.device, [3, 4, 5, 6])
    assert torch.load(io.BytesIO(file.getvalue()), map_location="cpu")[0].is_cpu
    assert torch.equal(pickle.loads(pickle.dumps(whole)), whole)
    safetensors.torch.save_file({"x": whole}, tmp_path / "x")
    assert torch.equal(safetensors.torch.load_file(tmp_path / "x", device="npu:1")["x"], whole)


def test_moving_a_module_keeps_its_parameters_tied():
    model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4))
    tied = model[1].weight = model[0].weight
    model.npu()
    assert model[0].weight is model[1].weight is tied
    assert tied.is_npu
    assert model.cpu()[0].weight is tied


LAYERS = {
    "convolution": lambda: nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.GELU()),
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True),
    "lstm": lambda: nn.LSTM(8, 4),
    "gru": lambda: nn.GRU(8, 4),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_training_matches_the_cpu(layer):
    def train(device):
        torch.manual_seed(0)
        model, given = LAYERS[layer]().to(device), torch.randn(3, 4, 8).to(device)
        optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for _ in range(3):
            optimiser.zero_grad()
            model(given)[0].sin().sum().backward()
            optimiser.step()
        return list(model.parameters())

    torch.testing.assert_close(train("npu"), train("cpu"), check_device=False, rtol=0, atol=1e-4)


def test_inference_mode():
    outside = torch.ones(4).npu()
    with torch.inference_mode():
        inside = (outside.view(2, 2).add_(1) * 2).t()
    assert inside.is_inference()
    assert (inside + 1).tolist() == [[5, 5], [5, 5]]


def test_autocast_follows_torch_npus_lists():
    x = torch.ones(2, 2).npu()
    with torch.autocast("npu"):
        assert [(x @ x).dtype, (x @ x).softmax(0).dtype] == [torch.float16, torch.float32]
        assert torch.addcmul(x.half(), x, x.half()).dtype == torch.float32
        assert [(x + x).dtype, x.int().sum().dtype] == [torch.float32, torch.int64]
        assert (x.cpu() @ x.cpu()).dtype == torch.float32
    with torch.npu.amp.autocast(dtype=torch.bfloat16):
        assert nn.functional.linear(x, x).dtype == torch.bfloat16
    with torch.autocast("cpu"):
        assert (x @ x).dtype == torch.float32


def test_each_thread_has_its_own_current_card():
    found = {}

    def work(index):
        torch.npu.set_device(index % 2)
        total = torch.zeros(8, device="npu")
        for _ in range(500):
            total = total + index
        found[index] = total.device.index, total[0].item()

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {index: (index % 2, 500 * index) for index in range(4)}
    assert torch.npu.current_device() == 0


@pytest.mark.full
def test_torch_compile_traces_npu_code():
    import torch_npu

    def step(x):
        return torch_npu.npu_rms_norm(x.sin(), torch.ones(8, device="npu"))[0] + 1

    x = torch.randn(2, 8).npu()
    assert torch.equal(torch.compile(step, fullgraph=True)(x), step(x))
