"""An adapter in a GGUF file equals PEFT's, for the adapter that it was converted from."""

import re

import gguf
import peft
import pytest
import torch
import transformers

import compile_engine
from compile_engine import AdapterError, CompileEngineError
from tests.hf.gguf.files import finish, interleaved, small, write_gguf
from tests.models import prompts
from tests.peft_adapters import assert_serves, trained
from tests.reference import SCORED

EXACT = {"compile": False, "matmul_dtype": "float32"}


def write_adapter(path, adapted, architecture="llama", keys=None):
    """Writes what llama.cpp's converter does."""
    writer = gguf.GGUFWriter(path, architecture)
    usual = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 8.0, "general.name": "It"}
    for key, value in (usual | (keys or {})).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for key, values in peft.get_peft_model_state_dict(adapted).items():
        module, half = re.search(r"(layers\..*)\.lora_(\w)", key).groups()
        name = names.get_name(f"model.{module}")
        if architecture == "llama" and half == "B" and name.endswith(("_q", "_k")):
            values = interleaved(values, 64)
        writer.add_tensor(f"{name}.weight.lora_{half.lower()}", values.numpy())
    return finish(writer, path)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Gives an engine on a quantized file, and a function that returns that file's model."""
    model = small("llama")
    path = write_gguf(tmp_path_factory.mktemp("gguf") / "model.gguf", model)

    def reference():
        fresh = small("llama")
        fresh.load_state_dict(model.state_dict())
        return fresh

    with compile_engine.load(path, **EXACT) as engine:
        yield engine, reference


def test_an_adapter_with_its_sampling_defaults(served, tmp_path):
    engine, reference = served
    adapted = trained(reference(), spread=0.03)
    engine.add_adapter("it", write_adapter(tmp_path / "a.gguf", adapted, keys={"general.sampling.top_k": 1}))
    assert_serves(engine, "it", adapted, reference())
    by_default, greedy = (
        engine.generate(prompts(9), adapter="it", max_tokens=8, **options)[0] for options in ({}, {"temperature": 0})
    )
    assert by_default.token_ids == greedy.token_ids


HEAD_COUNTS = {"llama.attention.head_count": 4, "llama.attention.head_count_kv": 2}
COPY_OF_THE_BASE = {
    **HEAD_COUNTS,
    "llama.block_count": 2,
    "llama.rope.freq_base": 10_000.0,
    "tokenizer.ggml.tokens": ["a", "b"],
    "tokenizer.chat_template": "a",
}


@pytest.mark.parametrize("keys", [COPY_OF_THE_BASE, HEAD_COUNTS], ids=["older llama.cpp", "Ollama"])
def test_an_adapter_with_keys_that_its_converter_copied_from_the_base(served, keys, tmp_path):
    engine, reference = served
    adapted = trained(reference(), spread=0.03)
    engine.add_adapter("copied", write_adapter(tmp_path / "a.gguf", adapted, keys=keys))
    assert_serves(engine, "copied", adapted, reference())


def test_an_activated_lora_starts_at_its_invocation(served, tmp_path):
    engine, reference = served
    adapted = trained(reference(), spread=0.03, alora_invocation_tokens=[7, 8], task_type="CAUSAL_LM")
    keys = {"adapter.alora.invocation_tokens": [7, 8]}
    engine.add_adapter("activated", write_adapter(tmp_path / "a.gguf", adapted, keys=keys))
    prompt = [*range(20, 50), 7, 8, 9]
    (completion,) = engine.generate([prompt], adapter="activated", **SCORED | {"max_tokens": 1})
    with torch.no_grad():
        expected = adapted(input_ids=torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
    assert completion.logprobs[0] == pytest.approx(float(expected[completion.token_ids[0]]), abs=1e-3)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architecture": "qwen2"}, "qwen2, not llama"),
        ({"keys": {"general.type": "model"}}, "no LoRA adapter"),
        ({"keys": {"adapter.lora.prompt_prefix": "Query: "}}, "prompt_prefix"),
        ({"keys": {"adapter.lora.use_dora": True}}, "use_dora"),
        ({"keys": {"llama.rope.freq_base": 5.0}}, "freq_base"),
        ({"keys": {"tokenizer.chat_template": "a"}}, "chat_template"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_refusals(served, changes, cause, tmp_path):
    engine, reference = served
    with pytest.raises(AdapterError, match=cause):
        engine.add_adapter("refused", write_adapter(tmp_path / "a.gguf", trained(reference()), **changes))


def test_an_adapter_is_no_model(served, tmp_path):
    with pytest.raises(CompileEngineError, match="adapters="):
        compile_engine.load(write_adapter(tmp_path / "a.gguf", trained(served[1]())))


def test_an_adapter_lands_on_the_language_model_and_not_on_the_tower(tmp_path):
    """Q and K are permuted by the language model's head size, which the outer config lacks."""
    tower = transformers.CLIPVisionConfig(
        hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=28, patch_size=14
    )
    config = transformers.LlavaConfig(
        text_config=small("llama", num_hidden_layers=1).config, vision_config=tower, image_token_index=3
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path)

    def reference():
        return transformers.LlavaForConditionalGeneration.from_pretrained(tmp_path)

    adapted = trained(reference(), spread=0.03, target_modules=".*language_model.*_proj")
    with compile_engine.load(tmp_path, **EXACT, adapters={"it": write_adapter(tmp_path / "a.gguf", adapted)}) as engine:
        assert_serves(engine, "it", adapted, reference())
