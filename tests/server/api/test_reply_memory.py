"""A large reply is whole and right, and the server never holds much more than a part of it."""

import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from compile_engine.server import limits
from compile_engine.server.api import json_writer
from compile_engine.server.api.json_writer import LazyList, json_pieces
from tests.server.wire import fetch, send

SCORED = {"echo": True, "logprobs": 20, "max_tokens": 1}
IDS = [*range(40, 240)]


def size_and_peak(server, route, body):
    tracemalloc.start()
    try:
        response = send(server, route, body).getresponse()
        size = sum(map(len, iter(lambda: response.read(1 << 16), b"")))
        assert response.status == 200
        return size, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "body",
    [
        lambda count: {"prompt": IDS, "n": count},
        lambda count: {"prompt": IDS, "n": count, "stop": "never", "stream": True},
        lambda count: {"prompt": [IDS] * count},
    ],
    ids=["choices", "a stream with a stop string", "prompts"],
)
def test_scored_prompts_take_less_memory_than_their_reply(tiny_server, body, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_REPLY_BYTES", 1000)
    # Both fill a step, whose own results are a fixed cost.
    small, large = (size_and_peak(tiny_server, "/v1/completions", SCORED | body(count)) for count in (3, 10))
    assert large[1] - small[1] < large[0] - small[0]


def test_only_a_very_large_reply_comes_without_its_length(tiny_server, monkeypatch):
    body = SCORED | {"prompt": IDS, "max_tokens": 0}
    held = send(tiny_server, "/v1/completions", body).getresponse()
    expected = held.read()
    assert int(held.headers["content-length"]) == len(expected) > json_writer.PIECE_BYTES
    monkeypatch.setattr(limits, "MAX_HELD_REPLY_BYTES", 1000)
    chunked = send(tiny_server, "/v1/completions", body).getresponse()
    assert chunked.chunked and json.load(chunked)["choices"] == json.loads(expected)["choices"]


def test_choices_that_share_their_prompts_scores_each_get_all(tiny_server):
    prompts = [IDS * 6, IDS[:3]]
    choices = fetch(tiny_server, "/v1/completions", SCORED | {"prompt": prompts, "n": 3})[1]["choices"]
    for i, prompt in enumerate(prompts):
        (alone,) = fetch(tiny_server, "/v1/completions", SCORED | {"prompt": prompt, "max_tokens": 0})[1]["choices"]
        for choice in choices[3 * i : 3 * i + 3]:
            scores = choice["logprobs"]["token_logprobs"]
            assert scores[1:-1] == pytest.approx(alone["logprobs"]["token_logprobs"][1:], abs=1e-4)


@given(st.lists(st.lists(st.text() | st.none() | st.floats(allow_nan=False, allow_infinity=False), max_size=200)))
def test_lazy_lists_are_written_as_lists(rows):
    lazy = {"a": {"rows": LazyList({"row": LazyList(iter(row), is_flat=True), "b": {}} for row in rows)}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_writer, "PIECE_BYTES", 16)
        *pieces, last = json_pieces(lazy)
    assert b"".join([*pieces, last]).decode() == json.dumps({"a": {"rows": [{"row": row, "b": {}} for row in rows]}})
    assert len(last) < 16 <= min(map(len, pieces))
