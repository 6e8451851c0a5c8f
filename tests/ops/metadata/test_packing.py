import pytest
import torch

from npu_ops import ParametersInvalid, build_decoder_info, pack_tokens, unpack_tokens


@pytest.mark.parametrize("lengths", [[2, 0, 3], [4, 4], [0, 0], []])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.float8_e4m3fn], ids=str)
def test_there_and_back(lengths, dtype):
    padded = torch.randint(-9, 9, (4, len(lengths), 2, 3)).to(dtype).transpose(0, 1)
    offsets = build_decoder_info(lengths, max_q_len=4).padding_offsets
    real = torch.arange(4) < torch.tensor(lengths)[:, None]

    packed = pack_tokens(padded, offsets)
    assert packed.dtype == dtype
    assert torch.equal(packed.float(), padded.float()[real])
    back = unpack_tokens(packed, offsets, len(lengths), 4, fill=-16)
    assert torch.equal(back.float(), padded.float().where(real[..., None, None], -16))


def test_token_ids():
    offsets = build_decoder_info([1, 2], max_q_len=2).padding_offsets
    assert unpack_tokens(torch.tensor([5, 6, 7]), offsets, 2, 2).tolist() == [[5, 0], [6, 7]]


@pytest.mark.parametrize("offsets", [[0, 3], [-1, 0], [1, 0], [0] * 5, [[0, 0]], [0.0, 0.0]])
def test_offsets_of_another_batch(offsets):
    offsets = torch.tensor(offsets)
    with pytest.raises(ParametersInvalid, match="padding_offsets"):
        pack_tokens(torch.zeros(2, 2), offsets)
    with pytest.raises(ParametersInvalid, match="padding_offsets"):
        unpack_tokens(torch.zeros(len(offsets)), offsets, 2, 2)


@pytest.mark.parametrize(
    ("packed", "fill", "name"),
    [
        (torch.zeros(1), 0, "packed"),
        (torch.zeros(2).char(), 200, "fill"),
        (torch.zeros(2).char(), -torch.inf, "fill"),
        (torch.zeros(2).half(), 1e9, "fill"),
    ],
)
def test_bad_unpacking(packed, fill, name):
    with pytest.raises(ParametersInvalid, match=name):
        unpack_tokens(packed, torch.tensor([0, 0]), 2, 2, fill=fill)
