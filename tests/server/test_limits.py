"""Past a limit there is a refusal, and nobody else is held up."""

import http.client
import json
import socket
import threading

import openai
import pydantic
import pytest

import compile_engine
from compile_engine.server import limits
from compile_engine.server.api.pooling_api import RerankRequest
from compile_engine.server.api.protocol import ChatRequest
from compile_engine.server.tokenize import DetokenizeRequest
from tests.inside import is_idle, wait_until
from tests.models import SMOL, tiny
from tests.server.wire import fetch, send

ENDLESS = {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True, "stream": True}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"prompt": ' + b"[" * 10**5 + b"]" * 10**5 + b"}", "nested"),
        (b'{"prompt": [' + b"1," * 2**21 + b"1]}", "values"),
        (b'{"prompt": [' + b"[]," * 2**18 + b"1]}", "lists and objects"),
        (b'{"prompt": "a", "n": ' + b"9" * 9999 + b"}", "pars"),
        (b"\xff\xfe\x00", "pars|JSON"),
        ({"prompt": "a", "n": 129}, "n: .* 128"),
        ({"prompt": ["a"] * 1025, "n": 2}, "2048"),
        ({"prompt": "a", "logprobs": 21}, "logprobs: .* 20"),
        ({"prompt": "a", "stop": ["b"] * 257}, "256"),
        ({"prompt": "a", "logit_bias": {"5": "high"}}, "logit_bias"),
        ({"prompt": "a" * 10**7}, "characters"),
    ],
    ids=lambda each: str(each)[:24],
)
def test_refusals(client, body, cause):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    with pytest.raises(openai.BadRequestError, match=cause):
        client.post(
            "/completions", cast_to=object, content=content, options={"headers": {"Content-Type": "application/json"}}
        )


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        *((ChatRequest, each, [[]] * 999) for each in ("messages", "tools", "stop", "stop_token_ids", "guided_choice")),
        (DetokenizeRequest, "tokens", ["a"] * 999),
        (RerankRequest, "documents", [dict.fromkeys(map(str, range(99)), 1)] * 99),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_validation_ends_at_the_first_wrong_item(kind, field, value):
    with pytest.raises(pydantic.ValidationError) as caught:
        kind.model_validate({field: value})
    assert 1 <= sum(each["loc"][0] == field for each in caught.value.errors()) <= 3


def test_brackets_in_text_are_no_nesting(server):
    assert fetch(server, "/tokenize", {"prompt": '\\"[{' * 500 + "\\"})[0] == 200


def test_a_large_body_is_refused_before_it_has_come(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=20)
    connection.request("POST", "/v1/completions", headers={"Content-Length": str(limits.MAX_BODY_BYTES + 1)})
    assert connection.getresponse().status == 413
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=20)
    connection.request("POST", "/v1/completions", (b" " * 2**20 for _ in range(17)))
    assert connection.getresponse().status == 413


def test_a_full_queue():
    engine = compile_engine.load(tiny("llama", max_position_embeddings=10**5), compile=False, max_num_seqs=1)
    body = {"prompt": [1], "max_tokens": 90000, "ignore_eos": True}
    with engine, engine.serve(port=0, block=False, max_queue=1) as server:
        held = [send(server, "/v1/completions", body) for _ in range(2)]
        wait_until(lambda: engine.stats().waiting == 1)
        response = send(server, "/v1/completions", body).getresponse()
        assert (response.status, response.headers["retry-after"]) == (429, "1")
        for each in held:
            each.close()
        wait_until(lambda: is_idle(engine))
        assert fetch(server, "/v1/completions", {"prompt": [1], "n": 5})[0] == 200


def test_a_reader_that_stops_reading_holds_nobody_up(server, client, smol):
    body = json.dumps(ENDLESS | {"n": 8, "logprobs": 20}).encode()
    with socket.socket() as idle:
        idle.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        idle.connect(("127.0.0.1", server.port))
        idle.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n")
        idle.sendall(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        reply = client.completions.create(model=SMOL, prompt="a", max_tokens=60, extra_body={"ignore_eos": True})
        assert reply.usage.completion_tokens == 60 and smol.stats().running == 8
    wait_until(lambda: is_idle(smol))


@pytest.mark.parametrize(
    "heavy",
    [
        {"prompt": [*["ab " * 4000] * 100, ""]},
        {"prompt": "a", "max_tokens": 1, "guided_choice": [f"{i * 7919:x} and {i}" for i in range(20_000)]},
    ],
    ids=["many long prompts", "a large grammar"],
)
def test_a_stream_goes_on_during_heavy_preparation(server, smol, heavy):
    """Counted in steps and not in seconds: the engine must take some between the request and its response."""
    stream = send(server, "/v1/completions", ENDLESS)
    response = stream.getresponse()
    worker, events = threading.Thread(target=fetch, args=(server, "/v1/completions", heavy)), 0
    worker.start()
    while worker.is_alive():
        events += response.readline().startswith(b"data:")
    response.close()
    stream.close()
    assert events > 3
    wait_until(lambda: is_idle(smol))


def test_an_errors_code_follows_its_cause_and_not_its_words(server):
    bodies = [{"prompt": "a", "max_tokens": 10**6}, {"prompt": "a", "model": "(max_model_len)"}]
    codes = [fetch(server, "/v1/completions", body)[1]["error"]["code"] for body in bodies]
    assert codes == ["context_length_exceeded", "model_not_found"]
