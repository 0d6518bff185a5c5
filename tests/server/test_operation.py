"""Metrics, logs, CORS and faults."""

import http.client
import logging
import re

import openai
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

import compile_engine
from tests.inside import is_idle, wait_until
from tests.models import prompts, tiny
from tests.peft_adapters import save_adapter
from tests.reference import SCORED, assert_matches
from tests.server.wire import fetch, send

NAME = 'a"b\\c} 1'


def samples(server):
    text = send(server, "/metrics").getresponse().read().decode()
    found = (each for family in text_string_to_metric_families(text) for each in family.samples)
    return {(each.name.removeprefix("compile_engine_"), *each.labels.values()): each.value for each in found}


def test_metrics_for_each_adapter(llama, llama_folder, tmp_path):
    engine = compile_engine.load(
        llama_folder, served_model_name="base", adapters={NAME: save_adapter(tiny("llama"), tmp_path)}
    )
    with engine, engine.serve(port=0, block=False) as server:
        for model in (NAME, NAME, "base", "absent"):
            fetch(
                server,
                "/v1/completions",
                {"model": model, "prompt": prompts(40)[0], "max_tokens": 5, "ignore_eos": True},
            )
        found = samples(server)
        expected = {
            ("time_to_first_token_seconds_count", NAME): 2,
            ("time_between_tokens_seconds_count", NAME): 8,
            ("prompt_tokens_total", NAME): 80,
            ("prefix_hit_tokens_total", NAME): 32,
            ("generated_tokens_total", "base"): 5,
            ("answers_total", "base", "length"): 1,
            ("responses_total", "/v1/completions", "404"): 1,
            ("waiting_sequences",): 0,
            ("kv_tokens_in_use",): 0,
        }
        assert {key: found[key] for key in expected} == expected
        assert 0 < found["time_to_first_token_seconds_sum", NAME] < 60
        engine.remove_adapter(NAME)
        later = samples(server)
        counters = {key: value for key, value in expected.items() if key[0].endswith("_total")}
        assert {key: later[key] for key in counters} == counters
        assert not any("absent" in key or (NAME in key and key[0].startswith("time_")) for key in later)


def test_request_ids_and_logs_without_the_prompt(client, server, caplog):
    with caplog.at_level(logging.DEBUG, "compile_engine"):
        made = client.chat.completions.create(model="", messages=[{"role": "user", "content": "secret"}], max_tokens=2)
        for given, kept in (("trace-7.a", True), ("secret\t\x9b2J", False)):
            response = send(server, "/secret?q=secret", headers={"X-Request-Id": given}).getresponse()
            assert (response.status, response.headers["x-request-id"] == given) == (404, kept)
        fetch(server, "/v1/completions", {"prompt": ["secret", {}], "model": "secret"})
        wait_until(lambda: "/v1/completions 404" in caplog.text)
    assert re.search(rf"{made._request_id} /v1/chat/completions 200 \d+ ms model=.* tokens=2\n", caplog.text)
    assert "trace-7.a other 404" in caplog.text and "secret" not in caplog.text


def test_cors_only_when_asked(server, llama):
    def preflight(target, origin):
        connection = http.client.HTTPConnection("127.0.0.1", target.port)
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        connection.request("OPTIONS", "/v1/completions", headers={"Origin": origin, **asked})
        return connection.getresponse().headers["access-control-allow-origin"]

    assert preflight(server, "https://app.example") is None
    with llama.serve(port=0, block=False, api_key="key", allowed_origins=["https://app.example"]) as open_server:
        assert [preflight(open_server, f"https://{each}.example") for each in ("app", "other")] == [
            "https://app.example",
            None,
        ]
        assert [fetch(open_server, each)[0] for each in ("/metrics", "/openapi.json", "/health")] == [401, 401, 200]


@pytest.mark.parametrize("stream", [False, True])
def test_a_fault_in_a_step(llama_folder, stream):
    """The back end is a real one, with a fuse: it fails so many times, as a device out of memory or dead would."""
    faults = []

    def fragile(graph, inputs):
        def run(*arguments):
            if faults:
                raise faults.pop()
            return graph.forward(*arguments)

        return run

    def ask():
        reply = client.completions.create(model=llama_folder, prompt=prompts(40)[0], max_tokens=3, stream=stream)
        return list(reply) if stream else reply

    with compile_engine.load(llama_folder, backend=fragile) as engine, engine.serve(port=0, block=False) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=60)
        faults.append(torch.OutOfMemoryError("no room"))
        with pytest.raises(openai.APIError, match="no room"):
            ask()
        assert fetch(server, "/health")[0] == 200 and is_idle(engine) and ask()
        assert_matches(tiny("llama"), *engine.generate(prompts(40), max_tokens=2, **SCORED))
        faults += [RuntimeError("the device is gone")] * 9
        for _ in range(2):
            with pytest.raises(openai.APIError, match="device is gone"):
                ask()
        status, reply = fetch(server, "/health")
        assert status == 503 and "device is gone" in reply["error"]["message"]
