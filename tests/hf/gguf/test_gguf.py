"""GGUF files equal transformers on the weights that the gguf package dequantizes."""

import ctypes
import json
import os
import random
import re
from contextlib import suppress
from pathlib import Path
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
from compile_engine.ops.quantization import layout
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

# The `gguf` package cannot decode the others yet.
NEWER_TYPES = ("Q1_0", "Q2_0", "F8_E4M3")
ALL = [Type(number) for number, kind in TYPES.items() if kind.name not in NEWER_TYPES]
NARROWEST = [kind for kind in ALL if re.match("IQ[123]|TQ1|Q2", kind.name)]  # whose scales weigh the most
EXACT = {"compile": False, "matmul_dtype": "float32"}


RARE = [kind for kind in ALL if re.match("IQ[123]|TQ|NV", kind.name)]
USUAL = [kind for kind in ALL if kind not in RARE]


@pytest.fixture(scope="module", params=[USUAL, RARE], ids=["usual types", "rare types"])
def mixed(request, tmp_path_factory):
    """A file with a type for each matrix, and a function that gives its model. One model has too few for all."""
    model = small("llama")
    path, state = (
        write_gguf(tmp_path_factory.mktemp("gguf") / "mixed.gguf", model, request.param[::-1]),
        model.state_dict(),
    )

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
    assert weight.segments[0].end - weight.segments[0].panels < stored * (1.23 if kind in NARROWEST else 1.04)
    assert torch.equal(layout.dequantize(weight.pack()), weight.dequantize())


@pytest.mark.parametrize("kind", [Type.IQ1_M, Type.IQ2_XS, Type.IQ3_S], ids=lambda each: each.name)
def test_a_shard_of_whole_entries_keeps_its_size_and_any_other_its_values(kind, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    writer.add_tensor("a", blocks_of(torch.randn(64, 512).numpy(), kind), raw_dtype=kind)
    weight = read_gguf(finish(writer, tmp_path / "a.gguf")).tensors["a"].weight()
    for features, bits in [(torch.arange(256, 512), weight.segments[0].stored_bits), (torch.arange(3, 99), 4)]:
        shard = weight.shard(1, features)
        assert shard.segments[0].stored_bits == bits
        assert torch.equal(layout.dequantize(shard.pack()), weight.dequantize()[:, features])


def test_each_expert_of_nvfp4_is_multiplied_by_its_scale(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    blocks = blocks_of(torch.randn(3, 40, 128).numpy(), Type.NVFP4)
    scales = np.array([0.5, 3, 1e-3], np.float32)
    writer.add_tensor("a.weight", blocks, raw_dtype=Type.NVFP4)
    writer.add_tensor("a.scale", scales)
    writer.add_tensor("a.input_scale", scales)
    (tensor,) = read_gguf(finish(writer, tmp_path / "a.gguf")).tensors.values()
    np.testing.assert_allclose(tensor.floats(), gguf.dequantize(blocks, Type.NVFP4) * scales[:, None, None], rtol=3e-7)


@pytest.mark.slow
@pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="needs LLAMA_CPP to name a built tree")
@pytest.mark.parametrize(
    "number", [number for number, kind in TYPES.items() if kind.name not in ("F32", "F16", "BF16")]
)
def test_each_type_equals_what_ggml_makes_of_its_own_blocks(number):
    ggml = ctypes.CDLL(str(next(Path(os.environ["LLAMA_CPP"]).glob("build/**/libggml-base.so"))))
    kind = TYPES[number]
    values = torch.randn(8, 512, generator=torch.Generator().manual_seed(0))
    importance = torch.ones(512)
    blocks = torch.empty(8, 512 // kind.weights, kind.nbytes, dtype=torch.uint8)
    expected = torch.empty_like(values)

    def address(tensor):
        return ctypes.c_void_p(tensor.data_ptr())

    sizes = map(ctypes.c_int64, (0, *values.shape))
    assert (
        ggml.ggml_quantize_chunk(number, address(values), address(blocks), *sizes, address(importance))
        == blocks.numel()
    )
    to_floats = ggml[f"dequantize_row_{re.sub('_k$', '_K', kind.name.lower())}"]
    to_floats(address(blocks), address(expected), ctypes.c_int64(values.numel()))
    torch.testing.assert_close(kind.decode(blocks).dequantize(512), expected, atol=1e-6, rtol=0)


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


def test_a_folder_stands_for_its_one_model(tmp_path):
    model = small("llama", num_hidden_layers=1)
    write_gguf(tmp_path / "a.gguf", model)
    for name in ("mmproj-a.gguf", "._a.gguf", "README.md"):
        (tmp_path / name).write_text("no model")
    with compile_engine.load(tmp_path, **EXACT) as engine:
        assert_matches(model, *engine.generate(prompts(9), max_tokens=2, **SCORED))
    (tmp_path / "b.gguf").touch()
    with pytest.raises(CompileEngineError, match=r"several GGUF models. Name one: a.gguf, b.gguf"):
        compile_engine.load(tmp_path)


@pytest.mark.parametrize(("pooling_type", "rows"), [(1, slice(None)), (2, slice(1)), (3, slice(-1, None))])
def test_a_file_that_states_its_pooling(pooling_type, rows, tmp_path):
    model = small("qwen3", num_hidden_layers=1)
    path = write_gguf(tmp_path / "a.gguf", model, keys={"qwen3.pooling_type": pooling_type})
    (text,) = prompts(12)
    pooled = model.model(torch.tensor([text])).last_hidden_state[0, rows].mean(0).detach()
    with compile_engine.load(path, **EXACT) as engine:
        torch.testing.assert_close(engine.embed([text])[0], pooled / pooled.norm(), atol=TOLERANCE, rtol=0)
