"""`speculative="ngram"` changes how many steps a completion takes, and nothing else."""

import pytest

import compile_engine
from compile_engine.config import EngineConfig
from compile_engine.scheduler.speculation.draft import NgramProposer, OutputCorpus
from tests.inside import is_idle
from tests.models import LENGTH, SMOL, prompts, tiny
from tests.peft_adapters import trained
from tests.reference import SCORED, assert_matches, pretrained
from tests.scheduler.speculation.drafting import drafting_freely
from tests.server.reciting import serving
from tests.text.speaking import TOOLS, Speaker, tokenizer_of
from tests.text.templates import FAMILIES

# With three tokens to choose from, a random model repeats itself often, and not always in the same way.
FEW = {"logit_bias": {5: 100, 6: 99, 7: 98}, "ignore_eos": True, "logprobs": 2}
TEXT = "The old bridge crosses the river north of the market, where ships wait out the winter in a small harbour."


def both(model, **options):
    engines = [compile_engine.load(model, compile=False, speculative=each, **options) for each in ("ngram", "off")]
    return list(map(drafting_freely, engines))


def assert_same(engines, batch, **options):
    steps, results = [], []
    for engine in engines:
        with engine.profile() as profile:
            results.append(engine.generate(batch, **FEW, **options))
        steps.append(len(profile.steps))
        assert is_idle(engine)
    for ours, plain in zip(*results, strict=True):
        assert (ours.token_ids, ours.finish_reason) == (plain.token_ids, plain.finish_reason)
        assert ours.logprobs == pytest.approx(plain.logprobs, abs=1e-4)
    assert steps[0] < steps[1], "some drafts were right"
    return results[0]


@pytest.fixture(scope="module")
def engines():
    pair = both(tiny("llama"), kv_cache_tokens=320, long_context={"rope_type": "linear", "factor": 2.0})
    yield pair
    for each in pair:
        each.close()


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"seed": 1}, {"seed": 2, "top_p": 0.8, "n": 2}, {"seed": 3, "frequency_penalty": 0.1}],
    ids=str,
)
def test_the_same_tokens_greedy_or_sampled(engines, options):
    completions = assert_same(engines, prompts(3, 20), max_tokens=60, **options)
    assert_matches(tiny("llama"), *completions)


def test_preemption_adapters_and_the_prefix_cache(engines):
    for engine in engines:
        engine.add_adapter("it", trained(tiny("llama")))
    before = engines[0].stats().preemptions
    first, *_ = assert_same(engines, prompts(40, 41, 42), adapter=[None, "it", None], max_tokens=120, seed=0)
    assert engines[0].stats().preemptions > before
    # Blocks that draft tokens have filled are hit, and hold no rejected token's keys.
    (first,) = engines[0].generate(first.prompt_token_ids, max_tokens=90, seed=5, **FEW)
    (again,) = engines[0].generate(first.prompt_token_ids + first.token_ids, max_tokens=3, logprobs=2)
    assert again.num_cached_tokens == 128
    assert_matches(tiny("llama"), again)


def test_no_draft_token_crosses_into_the_long_rope_table(engines):
    assert_same(engines, prompts(LENGTH - 30), max_tokens=60, temperature=0)


def test_with_a_window():
    pair = both(tiny("gemma2"), max_num_batched_tokens=16)
    with pair[0], pair[1]:
        assert_matches(tiny("gemma2"), *assert_same(pair, prompts(30), max_tokens=80, seed=0))


def test_copying_on_a_real_model(smol):
    prompt = f"{TEXT}\n{TEXT}\n{TEXT[:14]}"
    with drafting_freely(compile_engine.load(SMOL, speculative="ngram")) as engine:
        with engine.profile() as profile:
            (completion,) = engine.generate(prompt, max_tokens=20, **SCORED)
        assert len(profile.steps) <= 5
        assert_matches(pretrained(SMOL), completion)
        # A stop string and a grammar end a completion among the draft tokens.
        for options in ({"stop": "market"}, {"response_format": {"type": "regex", "regex": " crosses the sea"}}):
            (ours,), (plain,) = (each.generate(prompt, temperature=0, **options) for each in (engine, smol))
            assert (ours.text, ours.token_ids, ours.finish_reason) == (plain.text, plain.token_ids, "stop")


def test_there_are_as_many_draft_tokens_as_the_match_is_long():
    assert NgramProposer().propose([1, 2, 3, 4], 9).draft_ids == []
    assert NgramProposer().propose([1, 2, 3, 4, 5, 1, 2], 9).draft_ids == [3]
    assert NgramProposer().propose([*range(20), *range(6)], 9).draft_ids == [6, 7, 8, 9, 10]
    assert NgramProposer().propose([*range(20), *range(6)], 2).draft_ids == [6, 7]


def test_drafts_under_a_grammar(smol):
    record = '{"name": "Ada Lovelace", "city": "Leeds", "role": "engineer", "team": "storage"}'
    prompt, options = f"{record}\n{record}\n", {"response_format": {"type": "json_object"}, "temperature": 0}
    with drafting_freely(compile_engine.load(SMOL, speculative="ngram")) as engine, engine.profile() as profile:
        (ours,) = engine.generate(prompt, **options)
    assert ours.token_ids == smol.generate(prompt, **options)[0].token_ids and ours.text == record
    assert len(profile.steps) < len(ours.token_ids) / 2


@pytest.mark.parametrize("name", ["Qwen XML", "Gemma 4"])
def test_drafts_that_run_into_a_call_or_past_a_budget(name):
    """The prompt has the script in it, so drafts come across each change of grammar. Its port is not in the schema."""
    family, tokenizer = FAMILIES[name], tokenizer_of(FAMILIES[name])
    script = family.reasoning.format(reasoning="Hm, hm, hm, hm.") + "Wait.\n" + family.calls.replace("Cork", "Corx")
    turns, results = [{"role": "user", "content": script}], []
    scripts = {len(tokenizer.encode(Speaker(tokenizer).prompt(turns, **family.options))): script}
    for speculative in ("ngram", "off"):
        with serving(tokenizer, scripts, speculative=speculative) as server, server.engine.profile() as profile:
            drafting_freely(server.engine)
            request = {"temperature": 0, "max_tokens": 400, "chat_template_kwargs": family.options}
            outs = [server.engine.chat(turns, TOOLS, thinking_token_budget=n, **request)[0] for n in (None, 9)]
        results.append(([out.token_ids for out in outs], len(profile.steps)))
        assert "Cork" in outs[0].tool_calls[0].arguments and outs[1].num_reasoning_tokens == 9
    assert results[0][0] == results[1][0] and results[0][1] < results[1][1] - 50


def test_an_earlier_output_is_drafted_only_within_its_salt(engines):
    def run(salt, adapter=None):
        with engines[0].profile() as profile:
            (completion,) = engines[0].generate(
                prompts(9, seed=7), adapter, max_tokens=40, seed=1, ignore_eos=True, cache_salt=salt
            )
        return completion.token_ids, len(profile.steps)

    (tokens, first), (again, second), (other, third) = map(run, "aab")
    assert tokens == again == other and second < first / 4 and third == first
    engines[0].add_adapter("nearly the base", trained(tiny("llama"), spread=1e-6))
    assert run("a", "nearly the base") == (tokens, first)


@pytest.mark.parametrize(
    ("speculative", "salt", "is_shared"), [(None, None, False), (None, "a", True), ("auto", None, True)]
)
def test_by_default_only_a_salt_shares_outputs(speculative, salt, is_shared):
    """Or the timing of one client's request would tell it what another has been answered."""
    with drafting_freely(compile_engine.load(tiny("llama"), compile=False, speculative=speculative)) as engine:
        for _ in range(2):
            engine.generate(prompts(9, seed=7), max_tokens=40, seed=1, ignore_eos=True, cache_salt=salt)
        assert (engine.stats().accepted_draft_tokens > 20) == is_shared


@pytest.mark.parametrize(
    ("device_type", "options", "expected"),
    [
        ("cpu", {}, "auto"),
        ("cuda", {}, "off"),
        ("cuda", {"num_speculative_tokens": 2}, "auto"),
        ("cpu", {"async_scheduling": True}, "off"),
        ("cpu", {"debug": True}, "off"),
        ("cpu", {"backend": "eager"}, "off"),
        ("cpu", {"disable_passes": ["pack_projections"]}, "off"),
        ("cpu", {"extra_passes": [lambda graph: 0]}, "off"),
        ("cpu", {"extra_passes": [lambda graph: 0], "speculative": "auto"}, "ngram"),
        ("cpu", {"warmup_shapes": [4], "speculative": "auto"}, "ngram"),
    ],
)
def test_where_drafts_are_on_by_default(device_type, options, expected):
    assert EngineConfig.parse(options).speculation_on(device_type).speculative == expected


def test_the_corpus_forgets_its_oldest_outputs_and_never_drafts_a_prompt():
    corpus = OutputCorpus()
    for start in range(0, 100_000, 1000):
        corpus.add(None, [*range(start, start + 1000)], 100)
    assert corpus.lookup(None, range(500, 504)) is corpus.lookup(None, range(99_080, 99_084)) is None
    own = [*range(99_090, 99_100)]
    assert NgramProposer().propose(own, 3, corpus.lookup(None, own)).draft_ids == [99_100, 99_101, 99_102]
    assert len(corpus._latest) <= 2**16
