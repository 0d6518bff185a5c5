"""Who may call a server, by which names, and what its errors give away."""

import base64
import io
import os
import shutil

import httpx2
import pytest
from PIL import Image

import compile_engine
from compile_engine.entrypoints.api import client_of
from compile_engine.server.redaction import PathRedactor
from tests.models import SMOL, save_tiny, tiny
from tests.peft_adapters import WEIGHTS, save_adapter

ASK = {"prompt": [5, 6], "max_tokens": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny("llama", tmp_path_factory.mktemp("My private models") / "run 7", vocab_size=49152)


@pytest.fixture(scope="module")
def engine(folder):
    with compile_engine.load(folder, tokenizer=SMOL, compile=False, served_model_name=["first", "second"]) as engine:
        yield engine


def status(server, headers, body=ASK):
    return httpx2.post(f"http://127.0.0.1:{server.port}/v1/completions", json=body, headers=headers).status_code


def test_a_keyless_server_on_loopback_answers_only_its_own_pages(engine):
    with engine.serve(port=0, block=False) as server:
        port = server.port
        accepted = [
            {},
            {"Host": f"LOCALHOST:{port}"},
            {"Host": "[::1]:9"},
            {"Origin": f"http://127.0.0.1:{port}"},
            {"Origin": f"http://localhost:{port}"},
            {"Host": "localhost:9", "Origin": "http://localhost:9"},  # through a tunnel
        ]
        hosts = ["site.example", "localhost.site.example", "127.0.0.1.site.example", "a@localhost", "10.0.0.1", "[", ""]
        origins = ["http://site.example", f"http://site.example:{port}", "null", "", "http://localhost:3000", "file://"]
        refused = [*({"Host": host} for host in hosts), *({"Origin": origin} for origin in origins)]
        refused.append({"Host": f"site.example:{port}", "Origin": f"http://site.example:{port}"})
        assert [headers for headers in accepted if status(server, headers) != 200] == []
        assert [headers for headers in refused if status(server, headers) != 403] == []
        foreign = {"Origin": "http://site.example"}
        assert "allowed_origins" in httpx2.post(f"{server.url}/reset_prefix_cache", headers=foreign).text
        assert httpx2.post(f"{server.url}/v1/messages", headers=foreign).json()["error"]["type"] == "permission_error"


def test_what_widens_that(engine):
    proxied = {"Host": "llm.example", "Origin": "https://llm.example"}
    page = {"Origin": "https://app.example"}
    cases = [proxied, {"Origin": "https://llm.example"}, page, {"Origin": "file://"}]
    for options, expected in (
        ({"allowed_hosts": ["LLM.example"]}, [200, 200, 403, 403]),
        ({"allowed_hosts": "*"}, [200, 403, 403, 403]),
        ({"allowed_origins": ["https://app.example/"]}, [403, 403, 200, 403]),
        ({"allowed_origins": ["file://"]}, [403, 403, 403, 200]),
        ({"allowed_origins": "*"}, [403, 200, 200, 200]),
        ({"api_key": "key"}, [200, 200, 200, 200]),
    ):
        with engine.serve(port=0, block=False, **options) as server:
            assert [status(server, headers | {"x-api-key": "key"}) for headers in cases] == expected, options


@pytest.mark.parametrize(
    "options",
    [{"allowed_hosts": "https://a.example"}, {"allowed_origins": '["https://a.example"]'}, {"api_key": []}],
    ids=str,
)
def test_a_setting_that_would_not_work_is_refused(engine, options):
    with pytest.raises(compile_engine.RequestError, match=next(iter(options))):
        engine.serve(port=0, block=False, **options)


def test_each_key_and_each_name_of_a_list_works(engine):
    with engine.serve(port=0, block=False, api_key=["one", "two"]) as server:
        asked = [("one", "second"), ("two", "first"), ("three", "first"), ("one", "third")]
        assert [status(server, {"x-api-key": key}, ASK | {"model": name}) for key, name in asked] == [
            200,
            200,
            401,
            404,
        ]
        with httpx2.Client(base_url=server.url, headers={"x-api-key": "one"}) as http:
            assert [card["id"] for card in http.get("/v1/models").json()["data"]] == ["first", "second"]
            assert 'generated_tokens_total{model="first"} 2.0' in http.get("/metrics").text
    with pytest.raises(compile_engine.AdapterError, match="the model itself"):
        engine.add_adapter("second", "./anywhere")


def test_no_error_has_a_path_of_the_server(engine, folder, tmp_path):
    root = tmp_path / "My adapters"
    save_adapter(tiny("llama", vocab_size=49152), root / "team" / "broken")
    (root / "team" / "broken" / WEIGHTS).write_bytes(b"half")
    shutil.copytree(root / "team" / "broken", root / "bare", ignore=shutil.ignore_patterns(WEIGHTS))
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    chat = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}
    with engine.serve(port=0, block=False, adapter_root=root, adapters_on_demand=True) as server:
        for route, body, start in (
            ("/v1/chat/completions", chat, "first cannot take images"),
            ("/tokenize", chat, "first cannot take images"),
            ("/v1/completions", ASK | {"model": "team/broken"}, f"team/broken/{WEIGHTS} is truncated"),
            ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "team/broken"}, f"team/broken/{WEIGHTS} is"),
            ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "bare"}, "bare has no"),
        ):
            message = httpx2.post(server.url + route, json=body).json()["error"]["message"]
            assert message.startswith(start) and "My " not in message and str(tmp_path.parent) not in message


def test_paths_that_other_libraries_quote_go_and_other_text_stays(engine, folder):
    redactor = PathRedactor(client_of(engine))
    assert redactor.text(f"Cannot open '{folder}/config.json'.") == "Cannot open 'first/config.json'."
    assert redactor.text("Errno 28: '/tmp/a.b/user-0/x.so' (/usr/lib/libc.so)") == "Errno 28: 'x.so' (libc.so)"
    kept = "See /v1/models, #/usr/a/b, https://host/tmp/a/b, team/tmp/a and/or 1/2."
    assert redactor.text(kept) == kept


def test_only_the_first_error_resolves_links(engine, folder, monkeypatch):
    redactor = PathRedactor(client_of(engine))
    redactor.text("a/b")
    resolved = []
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "realpath", resolved.append)
        assert redactor.text(f"{folder}/config.json") == "first/config.json"
    assert resolved == []
