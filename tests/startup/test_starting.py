"""Warm starts from a manifest, and compiling in the background."""

import gc
import json
import os
import re
import shutil
import subprocess
import sys
import weakref
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import compile_engine
from compile_engine.cache.store import Cache
from compile_engine.compiler import huge_pages, stored_manifest
from compile_engine.compiler.backends import library_key
from compile_engine.config import EngineConfig
from compile_engine.engine import background
from compile_engine.entrypoints.cli import main
from compile_engine.metadata.model_spec import ProgramName
from compile_engine.ops.cpu.chain import Chain
from compile_engine.runner.memory import free_host_bytes, promised_bytes
from tests.inside import is_gone, model_of, wait_until
from tests.models import SMOL, prompts, save_tiny, tiny
from tests.peft_adapters import save_adapter, with_peft
from tests.reference import SCORED, assert_matches, pretrained
from tests.server.wire import fetch
from tests.text.speaking import tokenizer_of
from tests.text.templates import FAMILIES

WARM = """
import json, sys, urllib.request, compile_engine
engine, request = compile_engine.load(sys.argv[1]), {"max_tokens": 8, "seed": 0, "logprobs": 1}
answers = [*engine.generate("Café ☕", **request), *engine.chat([{"role": "user", "content": "Hi"}], **request)]
with engine.serve(port=0, block=False) as server:
    chat = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}).encode()
    post = urllib.request.Request(f"{server.url}/v1/chat/completions", chat, {"Content-Type": "application/json"})
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(post)
heavy = [name for name in ("transformers", "torch._dynamo", "torch._inductor", "sympy") if name in sys.modules]
engine.add_adapter("it", sys.argv[2])
answers += engine.generate("Hi", "it", **request)
print(json.dumps([heavy, [[answer.text, answer.logprobs] for answer in answers]]))
"""


def test_a_warm_start_imports_nothing_heavy_and_equals_a_cold_one(smol, tmp_path):
    adapter, request = save_adapter(pretrained.__wrapped__(SMOL), tmp_path), {"max_tokens": 8, "seed": 0, "logprobs": 1}
    with compile_engine.load(SMOL, adapters={"it": adapter}) as cold:
        answers = [*cold.generate("Café ☕", **request), *cold.chat([{"role": "user", "content": "Hi"}], **request)]
        answers += cold.generate("Hi", "it", **request)
    assert main(["compile", SMOL]) == 0
    done = subprocess.run([sys.executable, "-c", WARM, SMOL, adapter], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout) == [[], [[answer.text, answer.logprobs] for answer in answers]]


def has_manifest(folder, **options):
    return stored_manifest.has_manifest(Cache(), stored_manifest.identify(folder, EngineConfig.parse(options)))


def rewrite(file):
    """With the same size and time of modification, as a copy may have."""
    status = file.stat()
    file.write_bytes(file.read_bytes())
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_any_change_is_a_miss(tmp_path, monkeypatch):
    folder = save_tiny("llama", tmp_path)
    tokenizer_of(FAMILIES["Qwen XML"]).save_pretrained(folder)
    changes = [lambda name=name: rewrite(tmp_path / name) for name in ("model.safetensors", "config.json")]
    changes += [lambda: rewrite(tmp_path / "tokenizer.json"), (tmp_path / "chat_template.jinja").unlink]
    for change in changes:
        assert main(["compile", folder, "--no-compile"]) == 0 and has_manifest(folder)
        change()
        assert not has_manifest(folder)
    assert main(["compile", folder, "--no-compile"]) == 0 and has_manifest(folder, max_num_seqs=3)
    for name, value in {"dtype": "float16", "max_model_len": 64, "compress_weights": False, "pooling": "cls"}.items():
        assert not has_manifest(folder, **{name: value})
    monkeypatch.setattr(stored_manifest, "version", lambda name: "0")
    assert not has_manifest(folder)


def test_the_key_of_a_manifest_covers_the_source_of_each_class_that_is_stored(tmp_path):
    folder = save_tiny("llama", tmp_path)
    tokenizer_of(FAMILIES["Qwen XML"]).save_pretrained(folder)
    assert main(["compile", folder, "--no-compile"]) == 0
    entry = Cache().read("manifest", stored_manifest.identify(folder, EngineConfig()).key)["manifest.pickle"]
    pickled = {name.decode() for name in re.findall(rb"compile_engine\.(\w+)", entry)}
    packages = {name for name in pickled if find_spec(f"compile_engine.{name}")}  # the others are names of ops
    assert {"compiler", "config", "startup", "text"} <= packages <= set(stored_manifest._SOURCES)


def test_a_patch_to_transformers_is_neither_kept_in_a_manifest_nor_lost_to_one(tmp_path, monkeypatch):
    settings = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}, "num_hidden_layers": 1}
    folder, linear = save_tiny("llama", tmp_path, **settings), ROPE_INIT_FUNCTIONS["linear"]
    for is_stored in (False, True):
        with monkeypatch.context() as patch:
            patch.setitem(ROPE_INIT_FUNCTIONS, "linear", lambda *args, **kwargs: (linear(*args, **kwargs)[0] / 4, 1.0))
            with compile_engine.load(folder, compile=False) as engine:
                assert_matches(tiny("llama", **settings), *engine.generate(prompts(30), max_tokens=3, **SCORED))
        assert has_manifest(folder) == is_stored
        assert main(["compile", folder, "--no-compile"]) == 0


def test_an_engine_does_not_keep_the_users_model():
    alive = weakref.ref(model := tiny("llama"))
    with compile_engine.load(model, compile=False):
        del model
        gc.collect()
        assert alive() is None


def test_weights_that_are_still_mapped_do_not_count_as_free_memory(tmp_path, monkeypatch):
    folder, promised, move = save_tiny("llama", tmp_path), [], huge_pages._move_to_huge_pages
    monkeypatch.setattr(
        huge_pages, "_move_to_huge_pages", lambda *args: promised.extend(promised_bytes.values()) or move(*args)
    )
    compile_engine.load(folder, compile=False).close()
    assert sum(promised) > 0.9 * (tmp_path / "model.safetensors").stat().st_size and not promised_bytes
    before = free_host_bytes()
    monkeypatch.setitem(promised_bytes, 0, before // 2)
    assert free_host_bytes() < 0.75 * before


def test_damaged_weights_in_the_cache_are_packed_again(tmp_path):
    folder = save_tiny("llama", tmp_path)
    assert main(["compile", folder, "--no-compile"]) == 0
    (label,) = (file for file in Cache().root.glob("weights-*/label.txt") if file.read_text() == folder)
    with open(label.with_name("weights.bin"), "r+b") as file:
        file.write(bytes(5000))
    assert not has_manifest(folder)
    with compile_engine.load(folder, compile=False) as engine:
        assert_matches(pretrained(folder), *engine.generate(prompts(9), max_tokens=3, **SCORED))
    assert has_manifest(folder)


@pytest.fixture
def lacking_the_head(llama, llama_folder, compile_cache, tmp_path, monkeypatch):
    """A cache with the tiny Llama's other subgraphs, so that little is left to compile."""
    root, subgraphs = Cache().root, llama._client.compile_info.spec.subgraphs
    kept = [*root.glob("kernels-*/"), *(Cache().folder("block", library_key(subgraph)) for subgraph in subgraphs[:-1])]
    for folder in kept:
        shutil.copytree(folder, tmp_path / "cache" / root.name / folder.name)
    monkeypatch.setenv("COMPILE_ENGINE_CACHE", str(tmp_path / "cache"))


def test_it_answers_at_once_and_switches_when_the_compiler_is_done(lacking_the_head, tmp_path, monkeypatch):
    monkeypatch.setattr(background, "_LOW_PRIORITY", 0)  # beside other tests
    folder, reference = save_tiny("llama", tmp_path / "model", num_hidden_layers=5), tiny("llama", num_hidden_layers=5)
    adapter = save_adapter(tiny("llama", num_hidden_layers=5), tmp_path / "it")
    with compile_engine.load(folder, compile="background", adapters={"it": adapter}) as engine:
        server, answers = engine.serve(port=0, block=False), []
        for state in ("compiling", "compiled"):
            assert fetch(server, "/health")[1]["compile"] == state
            answers.append(engine.generate(prompts(20, 3), [None, "it"], max_tokens=5, **SCORED))
            report = repr(engine.explain())  # which waits
        assert "AOTInductor" in report
        assert all(isinstance(stage, Chain) for stage in model_of(engine).programs[ProgramName.BACKBONE].route())
    assert_matches(reference, *(plain for plain, _ in answers))
    assert_matches(with_peft(reference, adapter), *(tuned for _, tuned in answers))
    assert has_manifest(folder)


@pytest.mark.slow
def test_a_short_command_does_not_wait_and_its_compiler_fills_the_cache(lacking_the_head, tmp_path):
    folder = save_tiny("llama", tmp_path / "model", vocab_size=300)
    tokenizer_of(FAMILIES["Qwen XML"]).save_pretrained(folder)
    command = [sys.executable, "-m", "compile_engine", "generate", folder, "Hi", "--max-tokens=2"]
    subprocess.run(command, capture_output=True, check=True)
    compilers = [p for p in psutil.process_iter(["cmdline"]) if background._PROGRAM in (p.info["cmdline"] or ())]
    (compiler,) = (p for p in compilers if p.environ().get("COMPILE_ENGINE_CACHE") == str(tmp_path / "cache"))
    assert compiler.nice() == 19
    wait_until(lambda: is_gone(compiler), 400)
    assert has_manifest(folder) and not any(Path(os.environ["COMPILE_ENGINE_CACHE"]).glob("*/scratch-*"))
    with compile_engine.load(folder) as engine:
        assert (engine.stats().traces, engine.stats().compiles) == (0, 0)
