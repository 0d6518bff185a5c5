"""Scheduling a step while the one before it runs gives the serial loop's results."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest

import compile_engine
from compile_engine.executor.worker import Worker
from tests.executor.threads import load_on_threads
from tests.inside import is_idle, wait_until
from tests.models import prompts, tiny
from tests.peft_adapters import trained
from tests.reference import SCORED, assert_matches
from tests.text.speaking import tokenizer_of
from tests.text.templates import FAMILIES
from tests.zoo.shrinking import tiny_of

X4 = {"rope_type": "linear", "factor": 4.0}
KINDS = [
    {"temperature": 0, "prompt_logprobs": 1, "logprobs": 2},
    {"stop_token_ids": range(3, 300, 12), "n": 2},
    {"stop": [*"aeiou"], "top_k": 50},
    {"repetition_penalty": 1.5, "frequency_penalty": 1, "temperature": 0.3},
    {"response_format": {"type": "regex", "regex": "([a-f][0-9]){4,9}x"}},
    {"min_tokens": 20, "bad_words": ["ab"], "top_p": 0.8},
    {"max_tokens": 0, "prompt_logprobs": 0},
    {"max_tokens": 1},
]


@pytest.mark.parametrize(("model_type", "ranks"), [("mistral", 2), ("qwen3_5_text", 1)])
def test_results_equal_the_serial_loops(model_type, ranks):
    chance, new_model = random.Random(model_type), partial(tiny_of, model_type, vocab_size=300)
    shared = prompts(33)[0]
    batch = [shared + own for own in prompts(*(chance.randint(1, 30) for _ in range(3 * len(KINDS))))]
    options = {
        "tokenizer": tokenizer_of(FAMILIES["Qwen XML"]),
        "adapters": {"it": trained(new_model(), target_modules=["q_proj"])},
        "kv_cache_tokens": 160,
        "max_num_batched_tokens": 24,
    }

    def results(engine):
        def ask(number):
            sampling = {"max_tokens": 30, "seed": number} | KINDS[number % len(KINDS)]
            return engine.generate(batch[number], [None, "it", None][number % 3], **sampling)

        with ThreadPoolExecutor(8) as pool:
            return [completion for own in pool.map(ask, range(len(batch))) for completion in own]

    with load_on_threads(new_model(), ranks, async_scheduling=True, **options) as engine:
        overlapped = results(engine)
        assert engine.stats().preemptions and engine.stats().prefix_hit_tokens and is_idle(engine)
    with compile_engine.load(new_model(), compile=False, **options) as engine:
        serial = results(engine)
    assert [(x.token_ids, x.text, x.finish_reason) for x in overlapped] == [
        (x.token_ids, x.text, x.finish_reason) for x in serial
    ]
    assert {completion.finish_reason for completion in serial} == {"stop", "length"}
    assert_matches(new_model(), overlapped[0])


@pytest.fixture(scope="module")
def engine():
    options = {"long_context": X4, "kv_cache_tokens": 96}
    with compile_engine.load(
        tiny("llama", max_position_embeddings=32), compile=False, async_scheduling=True, **options
    ) as own:
        yield own


def test_a_step_is_launched_before_the_last_ones_results_are_read(engine):
    calls = []

    def noting(name, function):
        return mock.patch.object(Worker, name, lambda *args: calls.append(name) or function(*args))

    with noting("forward", Worker.forward), noting("results", Worker.results):
        engine.generate(prompts(5), max_tokens=3, ignore_eos=True)
    assert calls == ["forward", "forward", "results", "forward", "results", "results"]


def test_a_request_crosses_to_the_long_rope_table_and_fills_the_pool(engine):
    (overlapped,) = engine.generate(prompts(27), max_tokens=70, **SCORED)
    with engine.profile():  # which runs the serial loop
        (serial,) = engine.generate(prompts(27), max_tokens=70, **SCORED)
    assert overlapped.token_ids == serial.token_ids and overlapped.logprobs == pytest.approx(serial.logprobs, abs=1e-4)


def test_a_cancelled_request_and_a_failed_step_leave_it_serving(engine):
    next(engine.stream(prompts(5)[0], max_tokens=80, ignore_eos=True))
    wait_until(lambda: is_idle(engine))
    results, failures = Worker.results, iter([None, None, RuntimeError("planted")])

    def failing(worker):
        if failure := next(failures, None):
            raise failure
        return results(worker)

    with (
        mock.patch.object(Worker, "results", failing),
        pytest.raises(compile_engine.CompileEngineError, match="planted"),
    ):
        engine.generate(prompts(5, 9), max_tokens=9, ignore_eos=True)
    assert_matches(tiny("llama"), *engine.generate(prompts(5, 9), max_tokens=9, **SCORED))
    assert is_idle(engine)
