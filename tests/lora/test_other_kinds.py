"""Adapters on experts, activated LoRA, IA3, classifiers and MLX's folders, each against PEFT."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import compile_engine
from compile_engine import AdapterError, RequestError
from tests.executor.threads import load_on_threads
from tests.models import SMOL, VOCAB, prompts, rounded, tiny, with_weights_in_groups
from tests.passes.shallow import shallow
from tests.peft_adapters import WEIGHTS, assert_serves, edit_config, edit_tensors, save_adapter, trained, with_peft
from tests.reference import SCORED, assert_matches
from tests.server.wire import fetch
from tests.zoo.shrinking import tiny_of

BOTH = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def small(model_type):
    layers = {"mixtral": 1, "gpt_oss": 1, "llama": 2}.get(model_type)
    if layers:
        return shallow(model_type, layers, vocab_size=VOCAB)
    return tiny_of(model_type, vocab_size=VOCAB)


def mixtral(layers):
    return tiny("mixtral", num_hidden_layers=layers)


@pytest.mark.parametrize(
    ("model_type", "settings", "ranks", "options"),
    [
        ("mixtral", {}, 2, {}),
        ("mixtral", {}, 1, {"quantization": "int4", "matmul_dtype": "float32"}),
        ("mixtral", {"target_modules": ["w2"]}, 1, {"quantization": "int8"}),
        pytest.param("gpt_oss", BOTH, 2, {}, marks=pytest.mark.slow),
        pytest.param("llama4_text", BOTH, 1, {}, marks=pytest.mark.slow),
    ],
)
def test_experts(model_type, settings, ranks, options, tmp_path):
    folder = save_adapter(small(model_type), tmp_path, **settings)
    weights = {"int4": lambda model: with_weights_in_groups(model, 4), "int8": rounded}
    base = weights.get(options.get("quantization"), lambda model: model)
    with load_on_threads(small(model_type), ranks, adapters={"it": folder}, **options) as engine:
        reference = with_peft(base(small(model_type)), folder)
        assert_serves(engine, "it", reference, base(small(model_type)))
        engine.add_adapter("again", folder)
        assert_matches(reference, *engine.generate(prompts(9), {"it": 0.25, "again": 0.75}, max_tokens=3, **SCORED))


@pytest.mark.slow
def test_experts_in_a_compiled_program(tmp_path):
    folder = save_adapter(mixtral(2), tmp_path)
    with compile_engine.load(mixtral(2), adapters={"it": folder}) as engine:
        assert_serves(engine, "it", with_peft(mixtral(2), folder), mixtral(2))


def test_the_keys_that_transformers_4_wrote_for_each_expert(tmp_path):
    """Some experts have no matrices, and the gate has none where the up projection has."""
    folder, merged, tensors = save_adapter(mixtral(1), tmp_path, target_modules=["q_proj"]), mixtral(1), {}
    experts, generator = merged.model.layers[0].mlp.experts, torch.Generator().manual_seed(0)
    gates, ups = experts.gate_up_proj.data.chunk(2, 1)
    for expert, leaf, stack in ((0, "w1", gates), (0, "w3", ups), (1, "w3", ups), (2, "w2", experts.down_proj.data)):
        a, b = (torch.randn(size, generator=generator) / 5 for size in ((4, stack.shape[2]), (stack.shape[1], 4)))
        stack[expert] += 2 * b @ a
        prefix = f"base_model.model.model.layers.0.block_sparse_moe.experts.{expert}.{leaf}"
        tensors |= {f"{prefix}.lora_A.weight": a, f"{prefix}.lora_B.weight": b}
    edit_tensors(folder, lambda _: tensors)
    edit_config(folder, target_modules=["w1", "w2", "w3"], target_parameters=None)
    with load_on_threads(mixtral(1), 2, adapters={"it": folder}) as engine:
        assert_serves(engine, "it", merged, mixtral(1))
        edit_tensors(folder, lambda own: {key.replace(".2.w2", ".99.w2"): value for key, value in own.items()})
        with pytest.raises(AdapterError, match="no expert"):
            engine.add_adapter("it", folder)


@pytest.mark.parametrize("model_type", ["llama", pytest.param("qwen3_5_text", marks=pytest.mark.slow)])
def test_activated_lora_shares_the_base_models_prefix(model_type, tmp_path):
    settings = {"alora_invocation_tokens": [1, 2], "task_type": "CAUSAL_LM", "target_modules": ["k_proj", "up_proj"]}
    folder, context = save_adapter(small(model_type), tmp_path, **settings), prompts(37)[0]
    batch = [[*context, 1, 2, *prompts(20)[0]], [*context, 1, 2, 5, 1, 2], [1, 2, *context], [*context, 7]]
    options = {"max_tokens": 3, "logprobs": 2, "temperature": 0, "logit_bias": {1: -100}}
    with load_on_threads(small(model_type), 1, adapters={"it": folder}, max_num_batched_tokens=48) as engine:
        engine.generate(context, max_tokens=1)
        completions = engine.generate(batch, "it", **options)
        (base,), (again,) = (engine.generate(batch[0], name, **options) for name in (None, "it"))
        with pytest.raises(RequestError, match="activated"):
            engine.generate(batch, {"it": 0.5})
    assert [each.num_cached_tokens for each in (*completions, base, again)] == [32, 32, 0, 32, 32, 48]
    assert_matches(with_peft(small(model_type), folder), *completions, again)
    assert_matches(small(model_type), base, completions[3])
    assert abs(base.logprobs[0] - again.logprobs[0]) > 0.01


@pytest.mark.parametrize(("model_type", "ranks"), [("qwen2", 2), ("gpt2", 1)])
def test_ia3(model_type, ranks, tmp_path):
    adapted = peft.get_peft_model(tiny(model_type, num_hidden_layers=1), peft.IA3Config())
    for parameter in adapted.parameters():
        parameter.data += (
            torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0)) / 3 * parameter.requires_grad
        )
    adapted.save_pretrained(tmp_path)
    with load_on_threads(tiny(model_type, num_hidden_layers=1), ranks, adapters={"it": tmp_path}) as engine:
        assert_serves(engine, "it", adapted.eval(), tiny(model_type, num_hidden_layers=1))


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_an_mlx_folder(llama, kind, tmp_path):
    folder = save_adapter(tiny("llama"), tmp_path / "peft", use_dora=kind == "dora")
    names = {"lora_A.weight": "lora_a", "lora_B.weight": "lora_b", "lora_magnitude_vector": "m"}
    tensors = {
        key.removeprefix("base_model.model.").replace(theirs, ours): tensor.t().contiguous()
        for key, tensor in load_file(folder / WEIGHTS).items()
        for theirs, ours in names.items()
        if key.endswith(theirs)
    }
    save_file(tensors, tmp_path / "adapters.safetensors")
    config = {"fine_tune_type": kind, "num_layers": 16, "iters": 9, "lora_parameters": {"rank": 4, "scale": 2.0}}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    llama.add_adapter("mlx", tmp_path)
    assert_serves(llama, "mlx", with_peft(tiny("llama"), folder), tiny("llama"))
    llama.remove_adapter("mlx")


def classifier(labels):
    base = tiny("llama", vocab_size=49152, pad_token_id=2, num_hidden_layers=1)
    config = type(base.config)(**base.config.to_dict() | {"id2label": dict(enumerate(labels)), "label2id": None})
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForSequenceClassification.from_config(config)
    model.model.load_state_dict(base.model.state_dict())
    return model.eval()


def logits_of(model, token_ids):
    with torch.no_grad():
        return model(input_ids=torch.tensor([token_ids])).logits[0]


def test_classifiers_as_adapters_and_as_a_model(tmp_path):
    tokenizer, texts = AutoTokenizer.from_pretrained(SMOL), ["It is fine.", "No.<|im_end|>", [5, 6, 7]]
    ids = [tokenizer.encode(text) if isinstance(text, str) else text for text in texts]
    mood, reward = (trained(classifier(labels), task_type="SEQ_CLS") for labels in ("abc", "r"))
    mood.save_pretrained(tmp_path)
    mood.get_base_model().config.save_pretrained(tmp_path)
    options = {"tokenizer": SMOL, "compile": False, "adapters": {"mood": tmp_path, "reward": reward}}
    with (
        compile_engine.load(tiny("llama", vocab_size=49152, pad_token_id=2, num_hidden_layers=1), **options) as engine,
        engine.serve(port=0, block=False) as server,
    ):
        results = engine.classify(texts, ["mood", "mood", "reward"])
        over_http = fetch(server, "/classify", {"model": "mood", "input": texts[0]})[1]["data"][0]
        pairs = fetch(server, "/v1/score", {"model": "reward", "text_1": "Why?", "text_2": texts[:1] * 2})[1]["data"]
        assert (
            "3 labels"
            in fetch(server, "/v1/score", {"model": "mood", "queries": "a", "documents": "b"})[1]["error"]["message"]
        )
        with pytest.raises(RequestError, match="is a classifier"):
            engine.generate("a", "mood")
        with pytest.raises(RequestError, match="needs a sequence classifier"):
            engine.classify("a")
    with compile_engine.load(classifier("xy"), tokenizer=SMOL, compile=False) as engine:
        results += engine.classify(texts[:1])
        for long in ("word " * 300, [5] * 300):
            with pytest.raises(RequestError, match="truncate=True"):
                engine.classify(["Short.", long])
        (cut,) = engine.classify("word " * 300, truncate=True)
        kept = tokenizer.encode("word " * 300, truncation=True, max_length=256)
        assert cut.logits == pytest.approx(logits_of(classifier("xy"), kept).tolist(), abs=1e-4)
    expected = [*map(logits_of, (mood, mood, reward, classifier("xy")), [*ids, ids[0]])]
    for result, logits, labels in zip(results, expected, ("abc", "abc", "r", "xy"), strict=True):
        probs = logits.softmax(0) if len(labels) > 1 else logits.sigmoid()
        assert result.logits + result.probs == pytest.approx(logits.tolist() + probs.tolist(), abs=1e-4)
        assert result.label == labels[logits.argmax()]
    assert (over_http["label"], over_http["probs"]) == (results[0].label, pytest.approx(results[0].probs, abs=1e-5))
    score = float(logits_of(reward, tokenizer("Why?", texts[0])["input_ids"]).sigmoid())
    assert [each["score"] for each in pairs] == pytest.approx([score] * 2, abs=1e-4)


def test_models_in_memory_with_their_own_scale_or_several_adapters(tmp_path):
    scaled = trained(mixtral(2), target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    wrappers = [module for module in scaled.modules() if isinstance(module, peft.tuners.lora.LoraLayer)]
    for number, module in enumerate(wrappers):
        module.set_scale("default", 0.5 + number)
    settings = {"target_modules": ["q_proj", "lm_head"], "feedforward_modules": []}
    two = peft.get_peft_model(mixtral(2), peft.IA3Config(**settings), adapter_name="x").eval()
    for parameter in two.parameters():
        parameter.data += torch.linspace(-1, 1, len(parameter)).view(-1, 1) if parameter.requires_grad else 0
    two.save_pretrained(tmp_path)
    two.add_adapter("y", peft.IA3Config(**settings))
    two.set_adapter("y")
    with load_on_threads(mixtral(2), 1, adapters={"scaled": scaled, "x": two, "saved": tmp_path / "x"}) as engine:
        two.set_adapter("x")
        for name, reference in (("scaled", scaled), ("x", two), ("saved", two)):
            assert_serves(engine, name, reference, mixtral(2))
        state = {key: tensor for key, tensor in scaled.state_dict().items() if "lora_" in key}
        state |= {key.replace("default", "other"): tensor + 1 for key, tensor in state.items()}
        with pytest.raises(AdapterError, match="gives other values"):
            engine.add_adapter("both", state, config=scaled.peft_config["default"])
        edit_config(tmp_path / "x", target_modules=["lm_head"])
        with pytest.raises(AdapterError, match="does not target"):
            engine.add_adapter("saved", tmp_path / "x")
        with pytest.raises(AdapterError, match="CAUSAL_LM"):
            engine.add_adapter("it", trained(mixtral(2), target_modules=["q_proj"], alora_invocation_tokens=[6]))
