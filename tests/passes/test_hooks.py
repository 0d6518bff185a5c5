"""`hook_points`, `capture` and `steer`, against transformers' forward hooks."""

import contextlib
import random
from functools import partial

import pytest
import torch

import compile_engine
from compile_engine import RequestError
from compile_engine.metadata import micro_batches
from tests import models
from tests.executor.threads import load_on_threads
from tests.inside import load_as_for_a_gpu, model_of
from tests.models import tiny, with_weights_in_groups
from tests.peft_adapters import save_adapter, with_peft
from tests.reference import TOLERANCE, assert_matches
from tests.replaying import Replaying
from tests.zoo.shrinking import VOCAB, tiny_of

prompts = partial(models.prompts, vocab=VOCAB)
GREEDY = {"logprobs": 3, "temperature": 0, "ignore_eos": True}
LAYER = "model.layers.1"
slow = partial(pytest.param, marks=pytest.mark.slow)


@contextlib.contextmanager
def hooked(model, paths, steer):
    """Yields each path's latest output."""
    inner, seen = model.get_base_model() if hasattr(model, "get_base_model") else model, {}

    def hook(path, module, args, output):
        first = (output[0] if isinstance(output, tuple) else output) + steer.get(path, 0)
        seen[path] = first[0] if first.dim() > 2 else first
        return (first, *output[1:]) if isinstance(output, tuple) else first

    with contextlib.ExitStack() as stack, torch.no_grad():
        for path in paths:
            stack.enter_context(inner.get_submodule(path).register_forward_hook(partial(hook, path)))
        yield seen


def assert_as_with_hooks(model, completion, paths, steer=None):
    with hooked(model, paths, steer or {}) as seen:
        assert_matches(model, completion)
        model(torch.tensor([completion.prompt_token_ids + completion.token_ids[:-1]]), use_cache=False)
    for path, rows in completion.activations.items():
        torch.testing.assert_close(rows, seen[path], atol=TOLERANCE, rtol=TOLERANCE)


@pytest.fixture(scope="module")
def engine():
    options = {"hook_points": [LAYER, "model.norm"], "max_capture_bytes": 10**6, "max_num_batched_tokens": 32}
    with compile_engine.load(tiny("llama"), compile=False, **options) as own:
        yield own


WAYS = [
    ("llama", {"speculative": "ngram", "quantization": "int4", "matmul_dtype": "float32"}, compile_engine.load),
    ("qwen3", {"micro_batches": 2}, partial(load_on_threads, ranks=2)),
    ("llama", {"max_num_seqs": 4}, partial(load_as_for_a_gpu, capture=Replaying)),
    slow("llama", {"compile": True}, compile_engine.load),
    slow("llama", {"warmup_shapes": [8, 24]}, compile_engine.load),
    slow("qwen3_next", {}, partial(load_on_threads, ranks=2, option="attention_data_parallel_size")),
    slow("deepseek_v3", {"distributed_executor_backend": "mp"}, compile_engine.load),
]


@pytest.mark.parametrize(("model_type", "options", "load"), WAYS)
def test_a_mixed_batch_under_preemption(model_type, options, load, tmp_path, monkeypatch):
    monkeypatch.setattr(micro_batches, "MIN_TOKENS", 16)
    chance, (shared,) = random.Random(repr(options)), prompts(33)
    reference = with_weights_in_groups(tiny_of(model_type), 4) if "quantization" in options else tiny_of(model_type)
    paths = ["model.embed_tokens", "model.layers.0.mlp", LAYER, "model.norm"]
    paths += [f"{LAYER}.self_attn.q_norm", f"{LAYER}.mlp.act_fn"] * (model_type == "qwen3")
    adapters = {"it": save_adapter(tiny_of(model_type), tmp_path, target_modules=["o_proj"])}
    small = {"compile": False, "kv_cache_tokens": 128, "max_num_batched_tokens": 24}
    with load(tiny_of(model_type), hook_points=paths, adapters=adapters, **small | options) as engine:
        sizes = engine.generate([5], max_tokens=0, capture=paths)[0].activations
        torch.manual_seed(0)
        steer = [
            {path: torch.randn(sizes[path].shape[-1]) / 3 for path in chance.sample(paths, n)} for n in (2, 0, 1) * 2
        ]
        batch, compiles = [shared + own * 3 for own in prompts(1, 2, 3, 4, 5, 6)], engine.stats().compiles
        ask = partial(engine.generate, batch, [None] * 3 + ["it"] * 3, max_tokens=20, steer=steer, **GREEDY)
        captured, plain = ask(capture=paths), ask()
        assert engine.stats().preemptions and engine.stats().compiles == compiles
    assert all(list(own.activations) == paths for own in captured) and not plain[0].activations
    for number in range(6):
        reference = with_peft(reference, tmp_path) if number == 3 else reference
        for completions in (captured, plain):
            assert_as_with_hooks(reference, completions[number], paths, steer[number])


def test_prefixes_are_shared_only_under_equal_steering_and_a_capture_has_every_row(engine):
    (prompt,), vector = prompts(40), torch.linspace(-1, 1, 64, requires_grad=True)
    ask = partial(engine.generate, prompt, max_tokens=3, **GREEDY)
    ways = [
        None,
        {LAYER: vector},
        {LAYER: vector * 2},
        {"model.norm": vector},
        {LAYER: vector.tolist()},
        {LAYER: [0] * 64},
    ]
    assert [ask(steer=steer)[0].num_cached_tokens for steer in ways] == [0, 0, 0, 0, 32, 32]
    (completion,) = ask(capture=LAYER)
    assert completion.activations[LAYER].shape == (42, 64)
    assert_as_with_hooks(tiny("llama"), completion, [LAYER])
    *_, last = engine.stream(
        prompt, max_tokens=9, stop_token_ids=completion.token_ids[1:2], temperature=0, capture=[LAYER]
    )
    torch.testing.assert_close(last.activations[LAYER], completion.activations[LAYER][:41])


def test_a_path_may_have_a_vector_for_each_prompt(engine):
    vectors = torch.linspace(-1, 1, 128).view(2, 64)
    for given in (vectors, vectors.numpy(), list(vectors), vectors.tolist()):
        completions = engine.generate(prompts(5, 5), max_tokens=2, steer={LAYER: given}, **GREEDY)
        for completion, vector in zip(completions, vectors, strict=True):
            assert_as_with_hooks(tiny("llama"), completion, [LAYER], {LAYER: vector})


def test_layers_without_a_hook_point_share_their_subgraph(engine):
    first, hooked_one, _ = (call.subgraph for call in model_of(engine).spec.calls if call.layer is not None)
    with compile_engine.load(tiny("llama", num_hidden_layers=5), compile=False, hook_points=["*.layers.[13]"]) as five:
        calls = [call.subgraph for call in model_of(five).spec.calls if call.layer is not None]
    assert calls == [first, hooked_one, first, hooked_one, first] and first != hooked_one


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capture": ["model.layer.1"]}, "no hook point. The nearest are model.layers.1, model.norm"),
        ({"steer": {"norm": torch.ones(64)}}, "The nearest are model.norm"),
        ({"steer": {LAYER: torch.ones(63)}}, r"needs 64 numbers for model.layers.1, not the shape \[63\]"),
        ({"steer": {LAYER: torch.ones(3, 64)}}, "3 vectors"),
        ({"steer": {LAYER: torch.full((64,), torch.nan)}}, "not finite"),
        ({"steer": {LAYER: "up"}}, "no vector"),
        ({"steer": torch.ones(64)}, "must map"),
        ({"capture": [LAYER], "n": 20, "max_tokens": 200}, "1,044,480 bytes, more than max_capture_bytes=1,000,000"),
    ],
)
def test_a_bad_request(engine, options, message):
    with pytest.raises(RequestError, match=message):
        engine.generate(prompts(5), **options)


@pytest.mark.parametrize(
    ("model_type", "pattern", "message"),
    [
        ("llama", "model.layers.0.mpl", "matches no module. The nearest are model.layers.0.mlp"),
        ("llama", "lm_head", "in the LM head"),
        ("mixtral", "*.experts.act_fn", "one row for each token"),
    ],
)
def test_a_bad_hook_point(model_type, pattern, message):
    with pytest.raises(RequestError, match=message):
        compile_engine.load(tiny(model_type, num_hidden_layers=1), compile=False, hook_points=[pattern])
