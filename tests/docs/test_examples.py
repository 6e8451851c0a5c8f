import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

pytestmark = pytest.mark.full

ROOT = Path(__file__).parents[2]
TEXT = "".join(f"Line {number} is naïve.\n" for number in range(30))


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    return run


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """Random weights and one token a byte, so that nothing is downloaded."""
    folder = tmp_path_factory.mktemp("model")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({each: i for i, each in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=512,
        initializer_range=0.3,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def masses(output):
    return {name: float(mass) for name, mass in re.findall(r"^  (\w+).* ([\d.]+)$", output, re.M)}


def test_decode_crosses_a_page_boundary(run):
    output = run("decode", "--context", 2175, "--steps", 3)
    assert "Back end: cpu (C++ kernels" in output
    assert "step 3: keys [2178, 546, 70]" in output
    assert output.count("matches the reference") == 3
    assert "fastest PyTorch composition" in output


def test_attention_layer_decodes_as_it_prefills(run):
    output = run("attention_layer", "--history", 2100, "--prompt", 3, "--steps", 2)
    assert "2105 tokens cached" in output
    assert len(re.findall(r"^\w.* +[\d.]+ +[\d.]+$", output, re.M)) == 6
    assert float(re.search(r"differs by (.*)\.", output)[1]) < 0.05  # a near tie may swap a key


@pytest.mark.parametrize("context", [0, 4349])
def test_deepseek_v4_finishes_an_entry_of_each_ratio(run, context):
    output = run("deepseek_v4", "--context", context, "--steps", 4)
    errors = [float(each) for each in re.findall(r"error ([\d.]+)", output)]
    assert len(errors) == 10
    assert 0 < max(errors) < 0.06
    assert f"after a rollback of 4: {context + 1} tokens" in output
    assert len(re.findall(r"[\d.]+ ms$", output, re.M)) == 7
    assert int(re.search(r"room for (\d+) pages", output)[1]) <= 4


def test_generate_gives_the_same_tokens_after_patch(run):
    output = run("generate", "--prompt", 300, "--steps", 4)
    assert re.search(r"^patch\(model\) .* 4 of 4$", output, re.M)


def test_real_text(run, tiny_model, tmp_path):
    output = run("real_text", "--model", tiny_model)
    kept = masses(output)
    assert 1 >= kept["oracle"] >= kept["lightning_indexer"] > 2 * max(kept["first"], kept["last"])
    assert "32 of 512 tokens" in output
    assert kept["sparse_attention"] != kept["dense"]
    assert kept["sparse_attention"] == pytest.approx(kept["dense"], rel=0.3)
    assert "no trained indexer" in output
    assert (tmp_path / "selection.png").read_bytes().startswith(b"\x89PNG")


def test_real_text_reads_a_file_saved_on_windows(run, tiny_model):
    Path("unix.txt").write_bytes(TEXT.encode())
    Path("windows.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    unix = run("real_text", "--model", tiny_model, "--text", "unix.txt")
    assert run("real_text", "--model", tiny_model, "--text", "windows.txt") == unix


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "readable UTF-8 file.*No such file"),
        (TEXT.encode("utf-16"), "readable UTF-8 file.*can't decode"),
        (b"", "at least 128 tokens, got 0"),
    ],
    ids=["missing", "utf-16", "empty"],
)
def test_real_text_names_a_bad_file(run, tiny_model, content, message):
    if content is not None:
        Path("text").write_bytes(content)
    with pytest.raises(SystemExit, match=f"--text: .*{message}"):
        run("real_text", "--model", tiny_model, "--text", "text")


def test_real_text_names_a_bad_model(run, tmp_path):
    with pytest.raises(SystemExit, match="--model: expected a causal language model"):
        run("real_text", "--model", tmp_path)


def test_kv_cache_resumes_in_a_new_process(run, tiny_model):
    output = run("kv_cache", "--model", tiny_model)
    rows = re.findall(r"^(\w+) +(\w+) +(\d+) +([\d.]+)$", output, re.M)
    sizes = {(keys, values): int(size) for keys, values, size, _ in rows}
    assert [sizes[mode, mode] for mode in ("none", "int8", "tq4", "tq3")] == [512, 192, 144, 112]
    assert len({row[3] for row in rows}) == len(rows)
    assert re.findall(r"restored (\d+) of 500", output) == ["0", "384"]
    first, resumed = re.findall("continues with .*", output)
    assert first == resumed


@pytest.mark.slow
def test_real_text_keeps_nine_tenths_of_a_real_models_attention(run):
    try:
        transformers.AutoConfig.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    output = run("real_text")
    assert "Back end: cpu (C++ kernels" in output
    assert "256 of 4096 tokens" in output
    assert masses(output)["lightning_indexer"] >= 0.90
    assert "256 of 2048 tokens in every layer" in output
    assert masses(output)["sparse_attention"] == pytest.approx(masses(output)["dense"], rel=0.02)


def test_run_script_lists_the_examples_when_given_another_name():
    done = subprocess.run([ROOT / "scripts" / "run.sh", "$(nope)"], capture_output=True, text=True)
    assert done.returncode == 2
    names = "attention_layer context_parallel decode deepseek_v4 generate kv_cache real_text vllm"
    assert done.stderr == f"No example is named '$(nope)'. Choose from: {names}\n"


def test_context_parallel_starts_its_own_ranks():
    command = [sys.executable, ROOT / "examples/context_parallel.py", "--context", "2302"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "2306 tokens, 1154 on rank 0: the result of a single device" in done.stdout, done.stderr


def test_ascend_code_is_tested_on_a_cpu():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "examples/ascend_ci"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "16 passed" in done.stdout, done.stdout
