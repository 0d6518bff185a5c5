"""Clients that come and go, and the server's own life."""

import gc
import socket

import openai
import pytest

import compile_engine
from compile_engine import CompileEngineError
from tests.inside import is_idle, wait_until
from tests.models import tiny
from tests.server.wire import fetch, send
from tests.text.speaking import byte_tokenizer

ENDLESS = {"prompt": "Once", "max_tokens": 8000, "ignore_eos": True}


@pytest.fixture(scope="module")
def endless_engine():
    """Its steps are cheap, and its context is so long that no request ends of its own accord."""
    model = tiny("llama", vocab_size=300, num_hidden_layers=1, max_position_embeddings=10**5)
    with compile_engine.load(model, tokenizer=byte_tokenizer(None), compile=False) as engine:
        yield engine


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_while_running_or_queued(endless_engine, stream):
    body = ENDLESS | {"max_tokens": 90000, "stream": stream}
    with endless_engine.serve(port=0, block=False) as server:
        running = send(server, "/v1/completions", body | {"prompt": ["Once"] * 2, "n": 128})
        wait_until(lambda: endless_engine.stats().running == 256)
        queued = send(server, "/v1/completions", body)
        wait_until(lambda: endless_engine.stats().waiting == 1)
        queued.close()
        wait_until(lambda: endless_engine.stats().waiting == 0)
        assert endless_engine.stats().running == 256
        running.close()
        wait_until(lambda: is_idle(endless_engine))


def test_stopping_the_server_ends_its_requests_and_not_the_engine(smol):
    with smol.serve(port=0, block=False) as own:
        connection = send(own, "/v1/completions", ENDLESS)
        wait_until(lambda: smol.stats().running == 1)
    wait_until(lambda: is_idle(smol))
    connection.close()
    with pytest.raises(ConnectionRefusedError):
        fetch(own, "/health")


def test_the_api_key_guards_all_but_health(llama):
    with llama.serve(port=0, api_key="sesame", block=False) as own:
        assert [fetch(own, path)[0] for path in ("/health", "/v1/models", "/openapi.json")] == [200, 401, 401]
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=f"{own.url}/v1", api_key="sesam").models.list()
        assert len(openai.OpenAI(base_url=f"{own.url}/v1", api_key="sesame").models.list().data) == 1


def test_a_server_keeps_its_engine_alive_and_its_port_is_taken_over(llama, llama_folder):
    first = compile_engine.load(llama_folder, max_model_len=99).serve(port=0, block=False)
    gc.collect()
    assert fetch(first, "/v1/completions", {"prompt": [1, 2]})[0] == 200
    with llama.serve(port=first.port, block=False) as second:
        assert second.url == first.url == f"http://127.0.0.1:{first.port}"
        assert fetch(second, "/v1/models")[1]["data"][0]["max_model_len"] == 256


def test_another_programs_port_is_a_clear_error(llama):
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(CompileEngineError, match="another port"):
        llama.serve(port=other.getsockname()[1], block=False)
