"""Adapters that are loaded when a request names them, and uploads."""

import io
import os
import random
import re
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx2
import pytest

import compile_engine
from compile_engine.hf.files.versions import pin_files
from compile_engine.server import limits, metrics
from compile_engine.server.lora import adapter_root, on_demand
from tests.inside import wait_until
from tests.models import tiny
from tests.peft_adapters import CONFIG, WEIGHTS, save_adapter

NAMES = ["a", "b", "c", "team/d", "team/e"]
MAX_NUM_SEQS = 12
ASK = {"prompt": [5, 6, 7], "max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    for seed, name in enumerate(NAMES):
        save_adapter(tiny("llama"), root / name, seed)
    return root


@pytest.fixture(scope="module")
def engine():
    options = {"max_cpu_loras": 2, "max_num_seqs": MAX_NUM_SEQS, "served_model_name": "base"}
    with compile_engine.load(tiny("llama"), compile=False, **options) as engine:
        yield engine


@pytest.fixture(scope="module")
def expected(engine, saved):
    """By name, as the adapters give it when they are loaded by a call."""
    for name in NAMES:
        engine.add_adapter(name, saved / name)
    options, mix = {name: value for name, value in ASK.items() if name != "prompt"}, {"a": 0.5, "team/d": 0.5}
    outputs = engine.generate([ASK["prompt"]] * 6, [*NAMES, mix], **options)
    for name in NAMES:
        engine.remove_adapter(name)
    return {name: pytest.approx(out.logprobs, abs=1e-4) for name, out in zip([*NAMES, "mix"], outputs, strict=True)}


@pytest.fixture
def root(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "root")


@pytest.fixture
def http(engine, root, expected):
    switches = {"adapter_root": root, "adapters_on_demand": True, "adapter_uploads": True}
    with (
        engine.serve(port=0, block=False, **switches) as server,
        httpx2.Client(base_url=server.url, timeout=60) as http,
    ):
        yield http
    assert not engine.adapters


def ask(http, name, **more):
    body = ASK | ({"adapters": {"a": 0.5, "team/d": 0.5}} if name == "mix" else {"model": name}) | more
    reply = http.post("/v1/completions", json=body)
    return (
        reply.json()["choices"][0]["logprobs"]["token_logprobs"]
        if reply.is_success
        else (reply.status_code, reply.json()["error"]["message"])
    )


def metric(http, name):
    return float(re.search(f"^compile_engine_{name} (.*)", http.get("/metrics").text, re.MULTILINE)[1])


def generated_tokens(http):
    found = re.findall('generated_tokens_total{model="(.*?)"} (.*)', http.get("/metrics").text)
    return {name: float(count) for name, count in found}


def test_many_requests_over_few_places(engine, http, expected):
    def one(name):
        answer = ask(http, name)
        assert len(engine.adapters) <= 2
        return answer

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(one, ["c"] * 12)) == [expected["c"]] * 12 and metric(http, "adapter_loads_total") == 1
        names = random.Random(0).choices([*NAMES, "mix"], k=60)
        assert list(pool.map(one, names)) == [expected[name] for name in names]
    loads = metric(http, "adapter_loads_total")
    assert loads == metric(http, "adapter_evictions_total") + 2 == metric(http, "adapter_load_seconds_count") > 5
    assert len(set(re.findall('seconds_count{model="(.*?)"', http.get("/metrics").text))) <= 3
    asked = Counter(["c"] * 12 + ["base" if name == "mix" else name for name in names])
    assert generated_tokens(http) == {name: count * ASK["max_tokens"] for name, count in asked.items()}
    cards = http.get("/v1/models").json()["data"]
    assert {card["id"]: card["parent"] for card in cards} == {"base": None} | dict.fromkeys(NAMES, "base")


def test_names_past_the_limit_share_their_counters(http, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_COUNTED_MODELS", 2)
    for name in "abca":
        ask(http, name)
    assert generated_tokens(http) == {"a": 24, "(other)": 24}


def test_a_folder_that_changes(engine, http, root, expected, monkeypatch):
    weights = (root / "b" / WEIGHTS).read_bytes()
    assert ask(http, "a") == expected["a"]
    (root / "a" / WEIGHTS).write_bytes(weights[:999])
    for route, body in 2 * [("/v1/completions", ASK), ("/detokenize", {"tokens": [5]})]:
        reply = http.post(route, json=body | {"model": "a"})
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1") and "truncated" in reply.text
    assert ask(http, "mix")[0] == 503 and "a" not in engine.adapters
    monkeypatch.setattr(on_demand, "WRITING_S", 0)
    wait_until(lambda: ask(http, "a")[0] == 400)
    assert "truncated" in ask(http, "a")[1]
    (root / "a" / WEIGHTS).write_bytes(weights)
    assert ask(http, "a") == expected["b"]
    shutil.rmtree(root / "a")
    (root / "c" / CONFIG).unlink()
    assert ask(http, "a")[0] == 404 and CONFIG in ask(http, "c")[1]


def test_replaced_versions_count_against_the_bound_while_requests_hold_them(engine, http, root, expected):
    def replace_with(source):
        shutil.copy(root / source / WEIGHTS, root / "a" / WEIGHTS)

    def slowly(token_ids, logits):
        time.sleep(0.2 / MAX_NUM_SEQS)
        return logits

    # These take every place in the batch, so that later requests wait in the engine.
    blocker = engine.stream([5], n=MAX_NUM_SEQS, max_tokens=250, ignore_eos=True, logits_processors=[slowly])
    with ThreadPoolExecutor(3) as pool, closing(blocker):
        next(blocker)
        answers = [pool.submit(ask, http, "a")]
        wait_until(lambda: metric(http, "waiting_sequences") == 1)
        replace_with("b")
        answers.append(pool.submit(ask, http, "a"))
        wait_until(lambda: metric(http, "waiting_sequences") == 2)
        replace_with("c")
        answers.append(pool.submit(ask, http, "a"))
        time.sleep(0.5)
        loads = metric(http, "adapter_loads_total")
        blocker.close()
        assert [answer.result() for answer in answers] == [expected[name] for name in "abc"]
    assert loads == 2


def test_no_name_leads_outside_the_root(http, root, saved):
    (root / "link").symlink_to(saved / "a")
    (root / "b" / WEIGHTS).unlink()
    (root / "b" / WEIGHTS).symlink_to(saved / "b" / WEIGHTS)
    for name in ("link", str(saved / "a"), os.path.relpath(saved / "a", root), "team/../a", "team", "a/", ".", "a\0"):
        assert ask(http, name)[0] == 404
    assert "outside the adapter root" in ask(http, "b")[1]
    assert "link" not in http.get("/v1/models").text


def test_an_adapter_that_was_loaded_by_name_is_left_alone(engine, http, root, expected):
    assert ask(http, "a") == expected["a"]
    engine.add_adapter("a", root / "b")
    assert [ask(http, name) for name in (*NAMES[1:], "a")] == [expected[name] for name in (*NAMES[1:], "b")]
    engine.remove_adapter("a")
    assert ask(http, "a") == expected["a"] and "base model" in ask(http, "mix", model="a")[1]


def test_the_released_flag_opens_nothing(engine, root):
    with engine.serve(port=0, block=False, adapter_root=root) as server, httpx2.Client(base_url=server.url) as http:
        assert ask(http, "a")[0] == upload(http, "new", root / "a").status_code == 404
    with pytest.raises(compile_engine.RequestError, match="needs adapter_root"):
        engine.serve(port=0, block=False, adapter_uploads=True)


def upload(http, name, folder, **changed):
    contents = {file.name: file.read_bytes() for file in folder.iterdir()} | changed
    return http.put(f"/v1/adapters/{name}", files=[("files", pair) for pair in contents.items() if pair[1]])


def test_uploads(engine, http, root, saved, expected, monkeypatch):
    for source in "ab":
        assert upload(http, "team/new", saved / source).is_success and ask(http, "team/new") == expected[source]
    (root / "alias").symlink_to("team/new")
    assert http.post("/v1/unload_lora_adapter", json={"lora_name": "team/new"}).status_code == 404
    for name, changed, cause in (
        ("alias", {}, "not uploaded"),
        ("team/new", {WEIGHTS: b"half"}, "team/new/adapter_model.safetensors is truncated"),
        ("team/new", {WEIGHTS: b"", "adapter_model.bin": b"pickle"}, "safetensors"),
        ("team/new", {CONFIG: b""}, CONFIG),
        ("team/new", {"../x.json": b"{}"}, "x.json"),
        ("a", {}, "not uploaded"),
        ("a/inner", {}, "not uploaded"),
        (".hidden", {}, "dot"),
        ("base", {}, "the model"),
    ):
        reply = upload(http, name, saved / "c", **changed)
        assert reply.status_code == 400 and cause in reply.json()["error"]["message"]
    monkeypatch.setattr(limits, "MAX_UPLOAD_BYTES", 2**20)
    assert upload(http, "team/new", saved / "c", **{"README.md": b"a" * 2**20}).status_code == 413
    assert ask(http, "team/new") == expected["b"] and len(os.listdir(root / ".uploads")) == 1
    with (
        compile_engine.load(tiny("llama"), compile=False) as restarted,
        restarted.serve(port=0, block=False, adapter_root=root, adapter_uploads=True) as server,
        httpx2.Client(base_url=server.url) as again,
    ):
        assert ask(again, "team/new") == expected["b"] and ask(again, "a")[0] == 404


def test_requests_during_uploads_get_one_version_or_the_other(http, saved, expected):
    assert upload(http, "new", saved / "a").is_success
    with ThreadPoolExecutor(4) as pool:
        uploads = pool.submit(lambda: [upload(http, "new", saved / source).status_code for source in "ba" * 8])
        answers = list(pool.map(lambda _: ask(http, "new"), range(60)))
    assert uploads.result() == [200] * 16
    assert [answer for answer in answers if answer not in (expected["a"], expected["b"])] == []


def test_an_upload_that_lands_during_a_lookup_is_found(root, saved, monkeypatch):
    adapters = adapter_root.AdapterRoot(root, serves_all=False)

    def publish():
        folder = adapters.stage({file.name: io.BytesIO(file.read_bytes()) for file in (saved / "a").iterdir()})
        adapters.publish(folder, "new")
        return folder

    def pin_after_an_upload(folder):
        if not landed:
            landed.append(publish())
        return pin_files(folder)

    publish()
    landed = []
    monkeypatch.setattr(adapter_root, "pin_files", pin_after_an_upload)
    assert adapters.version("new").location == str(landed[0])
