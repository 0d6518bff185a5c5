"""Each request has its own RoPE table, and its own limit."""

import itertools
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import compile_engine
from compile_engine import AdapterError, RequestError
from tests.inside import worker_of
from tests.models import LENGTH, SMOL, prompts, tiny
from tests.peft_adapters import edit_config, save_adapter, trained, with_peft
from tests.reference import SCORED, TOLERANCE, assert_matches, error_of, logprobs_of, pretrained

X2, X8 = ({"rope_type": "linear", "factor": factor} for factor in (2.0, 8.0))
YARN = {"rope_type": "yarn", "factor": 4.0}
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {
    "rope_type": "longrope",
    "factor": 2.0,
    "short_factor": [1 + i / 20 for i in range(8)],
    "long_factor": [1.0 + i for i in range(8)],
}
THETA = 500.0


def scaled(parameters, **settings):
    return tiny("llama", rope_parameters={"rope_theta": 1e4, **parameters}, **settings)


def at_limit(model, limit):
    """`dynamic` and `longrope` pick their frequencies by the length. Ours are those at the limit."""
    rotary = next(each for each in model.modules() if hasattr(each, "inv_freq"))
    rotary(torch.zeros(1), torch.tensor([[limit - 1]]))
    rotary.rope_type = "default"
    return model


def test_one_batch_of_four_scalings(engine, tmp_path):
    references = {None: tiny("llama")}
    for seed, (name, parameters) in enumerate({"x2": X2, "x8": X8, "yarn": YARN}.items()):
        folder = save_adapter(tiny("llama"), tmp_path / name, seed)
        engine.add_adapter(name, folder, parameters)
        references[name] = with_peft(scaled(parameters), folder)
    assert {name: each.max_model_len for name, each in engine.adapters.items()} == {"x2": 512, "x8": 2048, "yarn": 1024}
    lengths = {None: 100, "x2": LENGTH - 3, "x8": 3 * LENGTH, "yarn": LENGTH + 40}
    for seed, order in enumerate(itertools.islice(itertools.permutations(references), 0, None, 5)):
        batch = prompts(*(lengths[name] for name in order), seed=seed)
        for name, completion in zip(order, engine.generate(batch, adapter=order, max_tokens=24, **SCORED), strict=True):
            assert_matches(references[name], completion)
    assert error_of(with_peft(tiny("llama"), tmp_path / order[0]), completion) > 10 * TOLERANCE
    assert engine.stats().compiles == 0


def test_each_limit_is_exact(engine, folder):
    engine.add_adapter("x2", folder, X2)
    (last,) = engine.generate(prompts(2 * LENGTH - 1), adapter="x2", max_tokens=1, **SCORED)
    assert_matches(with_peft(scaled(X2), folder), last)
    for name, limit in ((None, LENGTH), ("x2", 2 * LENGTH)):
        with pytest.raises(RequestError, match=f"limit of {limit}"):
            engine.generate(prompts(limit - 1), adapter=name, max_tokens=2)


@pytest.fixture(scope="module")
def theta_engine():
    with compile_engine.load(scaled({"rope_type": "default", "rope_theta": THETA}), compile=False) as each:
        yield each


@pytest.mark.parametrize(
    ("argument", "config", "beside", "meant", "limit"),
    [
        ({"type": "linear", "factor": 2}, {"rope_scaling": X8}, {}, X2, 512),
        ({"rope_scaling": X2, "rope_theta": 90.0}, {}, {}, X2 | {"rope_theta": 90.0}, 512),
        (LLAMA3, {}, {}, LLAMA3, 1024),
        (None, {"rope_parameters": YARN, "context_length": 300}, {"rope_scaling": X8}, YARN, 1024),
        (None, {"rope_scaling": {"type": "linear", "factor": 2}, "rope_theta": 90}, {}, X2 | {"rope_theta": 90.0}, 512),
        (None, {"context_length": 300}, {"rope_scaling": {"type": "linear", "factor": 8}}, X8, 2048),
        (
            None,
            {},
            {"rope_parameters": X2 | {"rope_theta": 90.0}, "max_position_embeddings": 512},
            X2 | {"rope_theta": 90.0},
            512,
        ),
        (None, {}, {"rope_theta": 9e4, "max_position_embeddings": 700}, {"rope_theta": 9e4}, 700),
        (
            None,
            {},
            {"rope_scaling": YARN | {"original_max_position_embeddings": 256}, "max_position_embeddings": 1024},
            YARN,
            1024,
        ),
        (
            None,
            {"context_length": 2000},
            {"rope_scaling": None, "rope_theta": THETA, "max_position_embeddings": 256},
            X8,
            2000,
        ),
        (None, {"context_length": 512}, {}, X2, 512),
        (None, {"context_length": 512, "rope_theta": THETA}, {}, X2, 512),
        (None, {"context_length": 100}, {}, {}, LENGTH),
    ],
)
def test_where_the_scaling_is_written(theta_engine, folder, argument, config, beside, meant, limit):
    reference = with_peft(scaled({"rope_type": "default", "rope_theta": THETA} | meant), folder)
    edit_config(folder, **config)
    if beside:
        edit_config(folder, "config.json", **beside)
    theta_engine.add_adapter("it", folder, argument)
    assert theta_engine.adapters["it"].max_model_len == limit
    assert_matches(reference, *theta_engine.generate(prompts(min(limit - 2, 280)), "it", max_tokens=2, **SCORED))


def test_a_peft_model_brings_the_scaling_that_it_was_trained_with(engine):
    adapted = trained(scaled(X2))
    engine.add_adapter("it", adapted)
    assert_matches(adapted, *engine.generate(prompts(300), "it", max_tokens=2, **SCORED))


def test_equal_scalings_share_a_rope_table_and_it_goes_with_its_last_user(engine, folder):
    def rows():
        engine.stats()
        return len(worker_of(engine).rope_cache.tables[0])

    engine.add_adapter("a", folder, X2)
    edit_config(folder, context_length=400)
    engine.add_adapter("b", folder)
    engine.add_adapter("c", folder, YARN)
    assert rows() == 7 * LENGTH
    engine.remove_adapter("a")
    engine.remove_adapter("b")
    engine.add_adapter("d", folder, {"rope_theta": 77})
    assert rows() == 7 * LENGTH, "the gap is used"
    assert_matches(with_peft(scaled(YARN), folder), *engine.generate(prompts(99), "c", max_tokens=2, **SCORED))
    engine.remove_adapter("c")
    assert rows() == 2 * LENGTH


def test_on_a_model_that_is_scaled_already(folder):
    own = LLAMA3 | {"original_max_position_embeddings": 32}
    with compile_engine.load(scaled(own), compile=False, adapters={"it": folder}) as engine:

        def assert_means(parameters, limit):
            assert engine.adapters["it"].max_model_len == limit
            completions = engine.generate(prompts(99), "it", max_tokens=2, **SCORED)
            assert_matches(with_peft(scaled(parameters), folder), *completions)

        assert_means(own, LENGTH)
        engine.add_adapter("it", folder, YARN)
        assert_means(YARN, 4 * LENGTH)
        edit_config(folder, context_length=2 * LENGTH)
        with pytest.raises(AdapterError, match="the model's own llama3 scaling"):
            engine.add_adapter("it", folder)
        edit_config(folder, "config.json", rope_scaling=None, rope_theta=9e4)
        engine.add_adapter("it", folder)
        assert_means({"rope_type": "default", "rope_theta": 9e4}, LENGTH)


def test_max_model_len_lowers_every_limit(llama_folder, folder):
    edit_config(folder, context_length=2048)
    with compile_engine.load(llama_folder, max_model_len=300, max_num_seqs=1, adapters={"it": folder}) as engine:
        assert engine.adapters["it"].max_model_len == 300
        assert_matches(with_peft(scaled(X8), folder), *engine.generate(prompts(298), "it", max_tokens=2, **SCORED))
        with pytest.raises(RequestError, match=f"limit of {LENGTH}"):
            engine.generate(prompts(298))
    with pytest.warns(UserWarning, match="only lowers"):
        compile_engine.load(llama_folder, max_model_len=300).close()


def check_two_tables(engine, adapter, short, long):
    """Short requests beside and after a long one, and one that crosses the line."""
    shared = prompts(LENGTH + 30)[0]
    batch = [shared, shared[:60], shared[: LENGTH - 4]]
    beyond, within, crossing = engine.generate(batch, adapter, max_tokens=10, **SCORED)
    assert_matches(long, beyond)
    assert error_of(short, within) < TOLERANCE < error_of(long, within)
    assert_matches(short, *engine.generate(shared[:200], adapter, max_tokens=3, logprobs=1))
    token_ids = crossing.prompt_token_ids + crossing.token_ids
    for i, logprob in enumerate(crossing.logprobs, LENGTH - 4):
        expected = logprobs_of(short if i <= LENGTH else long, token_ids[:i])[-1, token_ids[i]]
        assert logprob == pytest.approx(float(expected), abs=TOLERANCE)


@pytest.mark.parametrize("parameters", [YARN, DYNAMIC], ids=lambda each: each["rope_type"])
def test_long_context_on_demand(llama, llama_folder, folder, parameters):
    with compile_engine.load(llama_folder, long_context=parameters, adapters={"it": folder}) as engine:
        check_two_tables(engine, None, tiny("llama"), at_limit(scaled(parameters), 512))
        check_two_tables(
            engine, "it", with_peft(tiny("llama"), folder), with_peft(at_limit(scaled(parameters), 512), folder)
        )


@pytest.mark.parametrize("parameters", [DYNAMIC, LONGROPE], ids=lambda each: each["rope_type"])
def test_scalings_that_depend_on_the_length(engine, folder, parameters):
    model = scaled(parameters, num_hidden_layers=1)
    with compile_engine.load(model, compile=False) as scaled_engine:
        check_two_tables(scaled_engine, None, model, at_limit(scaled(parameters, num_hidden_layers=1), 512))
    engine.add_adapter("it", folder, parameters)
    check_two_tables(
        engine, "it", with_peft(scaled(parameters), folder), with_peft(at_limit(scaled(parameters), 512), folder)
    )


@pytest.mark.parametrize(
    ("parameters", "cause"), [({"type": "linear"}, "needs factor"), ({"rope_theta": 9}, "no more")]
)
def test_a_bad_long_context(llama_folder, parameters, cause):
    with pytest.raises(RequestError, match=f"long_context .*{cause}"):
        compile_engine.load(llama_folder, long_context=parameters)


def test_a_table_for_each_layer_type(tmp_path):
    def gemma(full):
        parameters = {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": full | {"rope_theta": 1e4},
        }
        kinds = ["sliding_attention", "full_attention"]
        return tiny(
            "gemma3_text",
            head_dim=16,
            sliding_window=24,
            num_hidden_layers=2,
            layer_types=kinds,
            rope_parameters=parameters,
        )

    folder = save_adapter(gemma({"rope_type": "default"}), tmp_path, modules_to_save=["q_norm"])
    with compile_engine.load(gemma({"rope_type": "default"}), compile=False) as engine:
        for parameters in (X2, {"full_attention": X2}):
            engine.add_adapter("it", folder, parameters)
            assert_matches(with_peft(gemma(X2), folder), *engine.generate(prompts(300), "it", max_tokens=3, **SCORED))


def test_a_scaling_that_would_change_more_than_the_angles(tmp_path):
    sizes = {
        "num_key_value_heads": 4,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
    }
    model = tiny("deepseek_v3", **sizes, v_head_dim=16, num_hidden_layers=1)
    with compile_engine.load(model, compile=False) as engine:
        folder = save_adapter(model, tmp_path, target_modules=["q_b_proj"])
        engine.add_adapter("it", folder, X2)
        with pytest.raises(AdapterError, match="would change DeepseekV3Attention"):
            engine.add_adapter("it", folder, YARN | {"mscale": 1.0, "mscale_all_dim": 1.0})


@pytest.mark.slow
def test_a_real_model_beyond_its_length(smol, tmp_path):
    own = pretrained(SMOL).config
    references = {None: pretrained(SMOL)}
    for seed, (name, parameters) in enumerate({"x2": X2, "x8": X8, "yarn": YARN}.items()):
        settings = {"rope_parameters": own.rope_parameters | parameters, "dtype": torch.float32}
        references[name] = trained(AutoModelForCausalLM.from_pretrained(SMOL, **settings), seed, spread=0.01)
        references[name].save_pretrained(tmp_path / name)
        smol.add_adapter(name, tmp_path / name, parameters)
    # Prose, since among so many random tokens are some at which float32 transformers is itself 8e-4 from float64.
    text = AutoTokenizer.from_pretrained(SMOL).encode("\n".join(topics[each] for each in sorted(topics)), verbose=False)
    batch = [text[10_000 * i :][:length] for i, length in enumerate((200, 8300, 8400, 8250))]
    assert min(map(len, batch[1:])) > own.max_position_embeddings
    for name, completion in zip(references, smol.generate(batch, [*references], max_tokens=4, **SCORED), strict=True):
        assert_matches(references[name], completion)
    for name in list(smol.adapters):
        smol.remove_adapter(name)
