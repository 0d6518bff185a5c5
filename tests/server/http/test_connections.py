"""Clients that come and go, and the server's own life."""

import gc
import socket

import openai
import pytest

import compile_engine
from compile_engine import CompileEngineError
from tests.inside import is_idle, wait_until
from tests.server.wire import fetch, send

ENDLESS = {"prompt": "Once", "max_tokens": 8000, "ignore_eos": True}


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_while_running_or_queued(server, smol, stream):
    running = send(server, "/v1/completions", ENDLESS | {"prompt": ["Once"] * 2, "n": 128, "stream": stream})
    wait_until(lambda: smol.stats().running == 256)
    queued = send(server, "/v1/completions", ENDLESS | {"stream": stream})
    wait_until(lambda: smol.stats().waiting == 1)
    queued.close()
    wait_until(lambda: smol.stats().waiting == 0)
    assert smol.stats().running == 256
    running.close()
    wait_until(lambda: is_idle(smol))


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
