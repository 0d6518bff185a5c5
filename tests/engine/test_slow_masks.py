"""A request whose mask is late sits out steps, and one whose mask is past its budget fails alone."""

import json
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager

import psutil
import pytest
from transformers import PreTrainedTokenizerFast

import compile_engine
from compile_engine import RequestError
from compile_engine.engine import output_processor
from tests.inside import is_idle, wait_until
from tests.models import tiny
from tests.text.gbnf.grammars import byte_tokenizer
from tests.text.grammar.fuzz import grammar

NESTED = grammar('root ::= item{12}\nitem ::= [ab]+ "," | "(" item ")"')
# After the fourth letter, llguidance looks for the end of the fixed text without end.
ENDLESS = 'root ::= [cd]{4} more\nmore ::= "é" more "x"'
MODES = {
    "serial": {},
    "drafts": {"speculative": "ngram"},
    "async": {"async_scheduling": True},
    "debug": {"debug": True, "compile": None},
}


@pytest.fixture(scope="module", params=MODES)
def engine(request):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), eos_token="</s>")
    model = tiny("llama", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    options = {"compile": False, "kv_cache_tokens": 1024, **MODES[request.param]}
    with compile_engine.load(model, tokenizer=tokenizer, **options) as engine:
        yield engine


def test_parking_at_every_token_changes_no_result(engine, monkeypatch):
    options = {"response_format": NESTED, "n": 3, "seed": 0, "max_tokens": 20, "logprobs": 0, "prompt_logprobs": 0}
    expected = engine.generate(["ab,ab,ab,", "ba"], **options)
    monkeypatch.setattr(output_processor.OutputProcessor, "_wait_for_masks", lambda *_: None)
    parked = engine.generate(["ab,ab,ab,", "ba"], **options)
    assert [(each.token_ids, each.finish_reason) for each in parked] == [
        (each.token_ids, each.finish_reason) for each in expected
    ]
    assert parked[0].logprobs == pytest.approx(expected[0].logprobs, abs=1e-4)
    assert parked[1].prompt_logprobs[1:] == pytest.approx(expected[1].prompt_logprobs[1:], abs=1e-4)
    assert is_idle(engine)


@contextmanager
def masks_never_come():
    """Suspends the processes of this test's engine that follow grammars."""
    children = psutil.Process().children(recursive=True)
    followers = [child for child in children if "compile_engine.text.matching" in child.cmdline()]
    for process in followers:
        process.suspend()
    try:
        yield
    finally:
        for process in followers:
            process.resume()


def test_others_go_on_while_a_mask_is_late(engine):
    options = {"response_format": NESTED, "seed": 0, "max_tokens": 12}
    (expected,) = engine.generate("a", **options)
    results = []
    late = threading.Thread(target=lambda: results.extend(engine.generate("a", **options)))
    with masks_never_come():
        late.start()
        wait_until(lambda: not is_idle(engine))
        (plain,) = engine.generate("b", max_tokens=20, ignore_eos=True)
        assert len(plain.token_ids) == 20 and not results
    late.join()
    assert results[0].token_ids == expected.token_ids


def test_a_request_past_its_budget_fails_alone(engine):
    others = engine.stream("b", response_format=NESTED, seed=0, max_tokens=12)
    text = next(others).text
    with pytest.raises(RequestError, match="past its budget"):
        list(engine.stream("cdcdcdcd", response_format=grammar(ENDLESS), n=2))
    text += "".join(delta.text for delta in others)
    assert text == engine.generate("b", response_format=NESTED, seed=0, max_tokens=12)[0].text
    assert is_idle(engine)


@pytest.mark.parametrize("engine", ["serial"], indirect=True)
def test_over_http_it_is_the_clients_error(engine):
    def post(stream):
        body = json.dumps({"prompt": "a", "grammar": ENDLESS, "stream": stream}).encode()
        url = server.url.removesuffix("/v1") + "/v1/completions"
        return urllib.request.urlopen(urllib.request.Request(url, body, {"Content-Type": "application/json"}))

    with engine.serve(port=0, block=False) as server:
        with pytest.raises(urllib.error.HTTPError) as caught:
            post(stream=False)
        assert caught.value.code == 400 and "past its budget" in json.load(caught.value)["error"]["message"]
        with post(stream=True) as response:
            events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
        assert events[0]["choices"][0]["text"] and "past its budget" in events[-1]["error"]["message"]
