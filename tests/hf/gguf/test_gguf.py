"""GGUF files equal transformers on the weights that the gguf package dequantizes."""

import json
import random
import re
from contextlib import suppress
from unittest import mock

import gguf
import numpy as np
import pytest
import tokenizers
import torch
from gguf import GGMLQuantizationType as Type
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

import compile_engine
from compile_engine import CompileEngineError, UnsupportedModelError
from compile_engine.entrypoints.cli import main
from compile_engine.hf.gguf.tokenizer import GGUFText
from compile_engine.hf.gguf.vocabulary import read_vocabulary
from compile_engine.hf.source import open_model
from compile_engine.quant.ggml import TYPES
from compile_engine.quant.gguf_file import read_gguf
from compile_engine.quant.weight import dense
from tests.executor.threads import load_on_threads, weight_bytes_of
from tests.hf.gguf.files import blocks_of, finish, small, write_gguf
from tests.hf.gguf.vocabularies import byte_level, write_model
from tests.inside import model_of
from tests.models import SMOL, prompts
from tests.peft_adapters import assert_serves, save_adapter, with_peft
from tests.reference import SCORED, TOLERANCE, assert_matches, error_of

ALL = [Type(number) for number in TYPES]
EXACT = {"compile": False, "matmul_dtype": "float32"}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A file with every type, and a function that gives its model."""
    model = small("llama")
    path, state = write_gguf(tmp_path_factory.mktemp("gguf") / "mixed.gguf", model, ALL[::-1]), model.state_dict()

    def reference():
        fresh = small("llama")
        fresh.load_state_dict(state)
        return fresh

    return path, reference


@pytest.mark.parametrize("kind", ALL, ids=lambda each: each.name)
def test_each_type_is_decoded_to_the_bit(kind, tmp_path):
    writer, blocks = gguf.GGUFWriter(tmp_path / "a.gguf", "llama"), blocks_of(torch.randn(40, 512).numpy(), kind)
    writer.add_tensor("a", blocks, raw_dtype=kind)
    weight = read_gguf(finish(writer, tmp_path / "a.gguf")).tensors["a"].weight()
    assert np.array_equal(weight.dequantize().numpy(), gguf.dequantize(blocks, kind))
    stored = blocks.nbytes / len(blocks) * 64  # rows are padded to whole panels
    assert weight.nbytes - 512 < stored * {Type.Q2_K: 2, Type.Q3_K: 1.35}.get(kind, 1.04)


@pytest.mark.slow
def test_layers_of_different_types_share_a_compiled_subgraph_with_adapters(mixed, tmp_path):
    path, reference = mixed
    with compile_engine.load(path, matmul_dtype="float32") as engine:
        assert len({call.subgraph for call in model_of(engine).spec.calls if call.layer is not None}) == 1
        assert_matches(reference(), *engine.generate(prompts(1, 70), max_tokens=5, **SCORED))
        for i, case in enumerate([{"use_dora": True}, {"target_modules": ["embed_tokens", "q_proj", "lm_head"]}]):
            engine.add_adapter("it", folder := save_adapter(reference(), tmp_path / str(i), spread=0.03, **case))
            assert_serves(engine, "it", with_peft(reference(), folder), reference())
        assert re.search(r"4 bits \(\d+%\)", str(engine.explain()))


def test_int8_activations_are_close_and_do_not_depend_on_the_batch(mixed):
    (path, reference), batch = mixed, prompts(40, 3, 70)
    options = {"compile": False, "matmul_dtype": "int8", "enable_prefix_caching": False}
    with compile_engine.load(path, **options) as engine:
        together = engine.generate(batch, max_tokens=6, **SCORED)
        alone = [engine.generate(each, max_tokens=6, **SCORED)[0] for each in batch]
    assert [each.logprobs for each in together] == [each.logprobs for each in alone]
    assert TOLERANCE < max(error_of(reference(), each) for each in together) < 0.15


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen3", {"tie_word_embeddings": True}),
        ("mixtral", {"num_hidden_layers": 1, "num_local_experts": 3, "sliding_window": None}),
        (
            "qwen3_moe",
            {
                "num_hidden_layers": 1,
                "num_local_experts": 3,
                "num_experts_per_tok": 2,
                "moe_intermediate_size": 512,
                "norm_topk_prob": True,
            },
        ),
        pytest.param(
            "gemma3_text",
            {"num_hidden_layers": 6, "sliding_window": 20, "query_pre_attn_scalar": 64},
            marks=pytest.mark.slow,
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_architectures_with_drafts_and_on_two_ranks(model_type, settings, tmp_path):
    model = small(model_type, **settings)
    path = write_gguf(tmp_path / "a.gguf", model, [Type.Q5_0, Type.Q4_0, Type.Q8_0])
    with load_on_threads(path, 2, speculative="ngram", matmul_dtype="float32") as engine:
        assert_matches(model, *engine.generate([*prompts(1, 50), [5, 6, 7] * 9], max_tokens=6, **SCORED))
        assert max(weight_bytes_of(engine)) < 0.62 * path.stat().st_size


def test_a_16_bit_file_is_served_as_a_plain_checkpoint_and_can_be_quantized(tmp_path):
    model = small("llama")
    path = write_gguf(tmp_path / "a.gguf", model, [Type.F16])
    with compile_engine.load(path, compile=False) as engine:
        assert_matches(model, *engine.generate(prompts(30), max_tokens=3, **SCORED))
        assert "matrices in float16" in str(engine.explain())
    with compile_engine.load(path, compile=False, quantization="int4") as engine:
        assert weight_bytes_of(engine)[0] < 0.4 * path.stat().st_size


LLAMA3 = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


@pytest.mark.parametrize(
    ("rope", "keys"),
    [
        (LLAMA3, None),
        (LLAMA3 | {"original_max_position_embeddings": 64}, None),
        ({"rope_type": "linear", "factor": 4.0}, {"type": "linear", "factor": 4.0}),
        (
            {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096},
            {"type": "yarn", "factor": 4.0, "original_context_length": 4096},
        ),
    ],
    ids=["llama3", "other divisors", "linear", "yarn"],
)
def test_rope_scalings(rope, keys, tmp_path):
    rope_parameters = {"rope_theta": 10000.0, **rope}
    model = small("llama", num_hidden_layers=1, max_position_embeddings=16384, rope_parameters=rope_parameters)
    divisors = small("llama").model.rotary_emb.inv_freq / model.model.rotary_emb.inv_freq
    stated = {f"llama.rope.scaling.{key}": value for key, value in (keys or {}).items()}
    path = write_gguf(
        tmp_path / "a.gguf", model, keys=stated, tensors=None if keys else {"rope_freqs.weight": divisors.numpy()}
    )
    with compile_engine.load(path, **EXACT) as engine:
        (completion,) = engine.generate(prompts(600), max_tokens=2, **SCORED)
    assert_matches(model, completion)
    model.model.rotary_emb = small("llama").model.rotary_emb
    assert error_of(model, completion) > 10 * TOLERANCE


def test_a_split_file_and_one_that_lacks_a_part(tmp_path):
    model = small("llama")
    write_gguf(tmp_path / "a.gguf", model, split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    with compile_engine.load(first, **EXACT) as engine:
        assert_matches(model, *engine.generate(prompts(9), max_tokens=2, **SCORED))
    second.unlink()
    with pytest.raises(CompileEngineError, match=f"Cannot read {second}"):
        compile_engine.load(third)
    with pytest.raises(CompileEngineError, match="one of 3 parts"):
        compile_engine.load(first.rename(tmp_path / "renamed.gguf"))


def test_the_tokenizer_template_and_end_tokens_come_from_the_file(tmp_path):
    own, published = (
        AutoTokenizer.from_pretrained(SMOL),
        tokenizers.Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json")),
    )
    saved = json.loads(own.backend_tokenizer.to_str())["model"]
    keys = {"model": "gpt2", "pre": "smollm", "tokens": own.convert_ids_to_tokens(range(len(own))), "eos_token_id": 0}
    keys |= {"merges": [" ".join(pair) for pair in saved["merges"]], "token_type": [3] * 17 + [1] * (len(own) - 17)}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {
        "tokenizer.chat_template": own.chat_template
    }
    model = small("llama", vocab_size=len(own), hidden_size=32, num_hidden_layers=1, tie_word_embeddings=True)
    messages = [{"role": "user", "content": "In 1969,  it's 12345 km: é🙂\n\n 7"}]
    path = write_gguf(tmp_path / "a.gguf", model, keys=keys)
    with compile_engine.load(path, **EXACT) as engine:
        (completion,) = engine.chat(messages, logit_bias={2: 100})
        assert engine.generate("a", response_format={"type": "choice", "choice": ["é 12"]})[0].text == "é 12"
    assert (
        completion.prompt_token_ids
        == published.encode(own.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)).ids
    )
    assert (completion.token_ids, completion.finish_reason) == ([2], "stop")
    file = read_gguf(path)
    file.metadata["tokenizer.ggml.tokens"][5] = "<\uff5cUser\uff5c>"
    assert GGUFText(file).tokenizer().encode("<\uff5cUser\uff5c>") == [5]
    path.write_bytes(path.read_bytes().replace(b"smollm", b"future", 1))  # This is the pre-tokenizer's name.
    with pytest.raises(UnsupportedModelError, match=r"'future'.*tokenizer="):
        compile_engine.load(path)


def test_a_start_reads_the_file_and_its_vocabulary_once(tmp_path):
    path = write_model(tmp_path / "a.gguf", byte_level())
    with (
        mock.patch("compile_engine.hf.gguf.location.read_gguf", wraps=read_gguf) as reading_file,
        mock.patch("compile_engine.hf.gguf.tokenizer.read_vocabulary", wraps=read_vocabulary) as reading_tokens,
        compile_engine.load(path, compile=False) as engine,
    ):
        assert engine.generate("b", max_tokens=1)[0].token_ids
    assert (reading_file.call_count, reading_tokens.call_count) == (1, 1)


def test_check_compares_a_file_with_transformers(mixed, capsys):
    assert main(["check", str(mixed[0]), "--no-compile"]) == 0
    assert "within 0.001" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"keys": {"llama.logit_scale": 2.0}}, "llama.logit_scale"),
        ({"keys": {"llama.block_count": 10**9}}, "block_count"),
        ({"keys": {"llama.feed_forward_length": 128}}, "does not fit"),
        ({"keys": {"llama.embedding_length": "wide"}}, "embedding_length"),
        ({"keys": {"llama.context_length": None}}, "no 'context_length'"),
        ({"tensors": {"blk.0.attn_q.scale": np.ones(1, np.float32)}}, "attn_q.scale"),
        ({"tensors": {"other": np.ones(4, np.float64)}}, "type F64"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_refusals(changes, cause, tmp_path):
    with pytest.raises(CompileEngineError, match=cause):
        compile_engine.load(write_gguf(tmp_path / "a.gguf", small("llama"), **changes), **EXACT)


@pytest.mark.parametrize("options", [{"quantization": "int4"}, {"matmul_dtype": "bfloat16"}], ids=str)
def test_options_that_do_not_apply(mixed, options):
    with pytest.raises(compile_engine.RequestError, match=next(iter(options))):
        compile_engine.load(mixed[0], **options)


def test_a_truncated_or_damaged_file_is_read_or_refused(tmp_path):
    whole = write_gguf(tmp_path / "a.gguf", small("llama", hidden_size=32, intermediate_size=32)).read_bytes()
    header, chance, refused = gguf.GGUFReader(tmp_path / "a.gguf").data_offset, random.Random(0), 0
    for number in range(400):
        raw, path = bytearray(whole), tmp_path / f"{number}.gguf"
        at = chance.randrange(header)
        raw[at : at + 1] = chance.choice([b"", b"\0", b"\xff", chance.randbytes(1), bytes([raw[at] ^ 1])])
        path.write_bytes(whole[: chance.randrange(chance.choice([header, len(whole)]))] if number < 50 else raw)
        refused += 1
        with suppress(CompileEngineError):
            source = open_model(path, None, False)
            list(map(dense, source.read_state(set(source.meta_model.state_dict())).values()))
            refused -= 1
        assert number >= 50 or refused == number + 1
    assert 200 < refused < 400
