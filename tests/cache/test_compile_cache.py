"""One trace, no compilation after `load`, and a cache that can only make a start faster."""

import errno
import hashlib
import json
import os
import resource
import shutil
import stat
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch

import compile_engine
from compile_engine.cache.scratch import remove_abandoned, scratch_folder
from compile_engine.cache.store import Cache, _source_files, source_digest
from compile_engine.compiler.backends import library_key
from compile_engine.entrypoints.cli import main
from tests.models import prompts, save_tiny, tiny
from tests.reference import SCORED, assert_matches, pretrained

ONE_LAYER = {"num_hidden_layers": 1}
START = """
import hashlib
import json, sys, compile_engine
engine = compile_engine.load(sys.argv[1])
(completion,) = engine.generate([5, 6, 7], max_tokens=4, temperature=0, logprobs=0)
stats = engine.stats()
print(json.dumps([stats.traces, stats.compiles, "torch._inductor.graph" in sys.modules, completion.logprobs]))
"""


def start(folder, **environment):
    command = [sys.executable, "-c", START, folder]
    return subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def outcome(process):
    out, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors
    return [*json.loads(out), errors]


def expected_logprobs(engine):
    return pytest.approx(engine.generate([5, 6, 7], max_tokens=4, temperature=0, logprobs=0)[0].logprobs, abs=1e-4)


@pytest.fixture
def own_cache(llama, llama_folder, compile_cache, tmp_path, monkeypatch):
    """A copy of the shared cache, which holds the tiny Llama."""

    def others(folder, names):
        """The other models' weights are large."""
        labels = {name: Path(folder, name, "label.txt") for name in names}
        foreign = [name for name, label in labels.items() if label.exists() and label.read_text() != llama_folder]
        return [*foreign, *shutil.ignore_patterns("scratch-*", "*.lock")(folder, names)]

    with suppress(shutil.Error):  # another process of the run has replaced an entry of its own
        shutil.copytree(compile_cache, tmp_path / "cache", ignore=others)
    monkeypatch.setenv("COMPILE_ENGINE_CACHE", str(tmp_path / "cache"))
    return next((tmp_path / "cache").iterdir())


def check_one_trace_and_no_compilation_after_load(cache_folder, monkeypatch, compiles, **options):
    """Returns the engine's report."""
    exports = []
    export = torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *args, **kwargs: exports.append(1) or export(*args, **kwargs))
    monkeypatch.setenv("COMPILE_ENGINE_CACHE", str(cache_folder))
    model = tiny("llama")
    with compile_engine.load(model, max_num_batched_tokens=40, enable_prefix_caching=False, **options) as engine:
        loaded = engine.stats()
        assert loaded.traces == len(exports) == 1
        assert loaded.compiles == compiles
        with torch.compiler.set_stance("fail_on_recompile"):
            for count in range(1, 41):
                engine.generate(prompts(count), max_tokens=2, prompt_logprobs=0)
                engine.generate(prompts(*[1] * count), max_tokens=1)
            assert_matches(model, *engine.generate(prompts(1, 200, 17), max_tokens=20, **SCORED))
        assert (engine.stats().compiles, len(exports)) == (loaded.compiles, 1)
        return engine.explain()


@pytest.mark.slow
def test_inductor_compiles_the_embedding_one_layer_and_the_lm_head_once(tmp_path, monkeypatch):
    check_one_trace_and_no_compilation_after_load(tmp_path, monkeypatch, compiles=3)


def test_inductor_compiles_a_missing_layer_once_even_if_the_reports_patch_breaks(llama, tmp_path, monkeypatch):
    """Inductor's own modules have imported the patched function by now, so only the report meets the change."""
    import torch._inductor.codegen.cpp
    import torch._inductor.codegen.triton
    import torch._inductor.utils

    original = torch._inductor.utils.aggregate_origins

    def changed(nodes):
        if sys._getframe(1).f_globals["__name__"].startswith("compile_engine"):
            raise TypeError("its signature has changed")
        return original(nodes)

    monkeypatch.setattr(torch._inductor.utils, "aggregate_origins", changed)
    embedding, _, head = llama._client.compile_info.spec.subgraphs
    for entry in (Cache().folder("block", library_key(subgraph)) for subgraph in (embedding, head)):
        shutil.copytree(entry, tmp_path / entry.parent.name / entry.name)
    report = check_one_trace_and_no_compilation_after_load(tmp_path, monkeypatch, compiles=1)
    assert "AOTInductor" in str(report) and not report.subgraphs[1].kernels


def test_a_back_end_also_compiles_the_one_token_layer_once(tmp_path, monkeypatch):
    check_one_trace_and_no_compilation_after_load(tmp_path, monkeypatch, compiles=4, backend="aot_eager")


@pytest.mark.slow
def test_two_first_starts_at_once_and_then_a_second_process(llama, llama_folder, tmp_path):
    both = [start(llama_folder, COMPILE_ENGINE_CACHE=str(tmp_path)) for _ in range(2)]
    first, second = map(outcome, both)
    assert first[0] + second[0] == 1
    assert first[1] + second[1] == 3
    assert first[3] == second[3] == expected_logprobs(llama)
    assert outcome(start(llama_folder, COMPILE_ENGINE_CACHE=str(tmp_path)))[:4] == [0, 0, False, first[3]]
    assert stat.S_IMODE(next(tmp_path.iterdir()).stat().st_mode) == 0o700


@pytest.mark.slow
def test_a_damaged_cache_is_a_miss_with_one_warning(own_cache, llama_folder):
    for path in [*own_cache.glob("spec-*/spec.pickle"), *own_cache.glob("manifest-*/*.pickle")]:
        path.write_bytes(path.read_bytes()[:100])
    for path in own_cache.glob("block-*/block.so"):
        path.write_bytes(bytes(path.stat().st_size))
    with pytest.warns(UserWarning, match="damaged") as caught, compile_engine.load(llama_folder) as engine:
        assert (engine.stats().traces, engine.stats().compiles) == (1, 3)
        assert_matches(pretrained(llama_folder), *engine.generate(prompts(9), max_tokens=3, **SCORED))
    assert sum("damaged" in str(each.message) for each in caught) == 1
    with warnings.catch_warnings(action="error"), compile_engine.load(llama_folder) as engine:
        assert (engine.stats().traces, engine.stats().compiles) == (0, 0)


def test_a_running_engine_survives_the_loss_of_its_cache(own_cache, llama_folder):
    with compile_engine.load(llama_folder) as engine:
        for path in own_cache.rglob("*.so"):
            path.write_bytes(b"")
        assert_matches(pretrained(llama_folder), *engine.generate(prompts(9), max_tokens=3, **SCORED))


def test_an_unusable_cache_folder_is_a_warning(tmp_path, monkeypatch):
    folder = save_tiny("llama", tmp_path / "model", **ONE_LAYER)
    (tmp_path / "file").touch()
    monkeypatch.setenv("COMPILE_ENGINE_CACHE", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="Cannot use the compile cache"):
        compile_engine.load(folder, compile=False).close()


@pytest.mark.parametrize(
    "settings",
    [
        {"rms_norm_eps": 0.1},
        {"hidden_act": "gelu"},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
        {"tie_word_embeddings": True},
        {"seed": 1},
    ],
    ids=str,
)
def test_a_changed_model_in_the_same_folder_gets_no_stale_entry(settings, tmp_path):
    compile_engine.load(save_tiny("llama", tmp_path, **ONE_LAYER), compile=False).close()
    settings = settings | ONE_LAYER
    with compile_engine.load(save_tiny("llama", tmp_path, **settings), compile=False) as engine:
        assert_matches(tiny("llama", **settings), *engine.generate(prompts(20), max_tokens=3, **SCORED))


def test_options_changed_between_starts(tmp_path, monkeypatch):
    folder = save_tiny("llama", tmp_path / "model", **ONE_LAYER)

    def run(**options):
        with compile_engine.load(folder, compile=False, **options) as engine:
            return engine.generate(prompts(20), max_tokens=3, **SCORED)[0].prompt_logprobs

    changes = [{}, {"dtype": "bfloat16"}, {"kv_cache_dtype": "float16"}, {"max_model_len": 32}]
    in_turn = [run(**each) for each in changes]
    assert len({tuple(each) for each in in_turn}) == 3
    for i, options in enumerate(changes):
        monkeypatch.setenv("COMPILE_ENGINE_CACHE", str(tmp_path / str(i)))
        assert run(**options) == in_turn[i]


def test_a_hook_on_a_model_in_memory_is_not_lost_to_the_cache():
    model = tiny("llama", **ONE_LAYER)
    compile_engine.load(model, compile=False).close()
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output * 3)
    with compile_engine.load(model, compile=False) as engine:
        assert_matches(model, *engine.generate(prompts(20), max_tokens=3, **SCORED))


@pytest.mark.parametrize("kind", ["warm", pytest.param("cold", marks=pytest.mark.slow)])
def test_without_a_compiler_it_runs_and_says_once_what_to_install(llama, llama_folder, tmp_path, kind):
    if kind == "warm":  # with the manifest and the weights, but none of what the compiler has built
        assert main(["compile", llama_folder, "--no-compile"]) == 0
        root = Cache().root
        for label in (*root.glob("manifest-*/label.txt"), *root.glob("weights-*/label.txt")):
            with suppress(OSError):  # another process of the run has replaced an entry of its own
                if label.read_text() == llama_folder:
                    shutil.copytree(label.parent, tmp_path / root.name / label.parent.name)
    process = start(llama_folder, PATH=str(Path(sys.executable).parent), CXX="", COMPILE_ENGINE_CACHE=str(tmp_path))
    _, compiles, _, logprobs, errors = outcome(process)
    assert (compiles, logprobs) == (0, expected_logprobs(llama))
    assert errors.count("apt install g++") == 1


TWO_ENGINES = """
import sys, compile_engine
first = compile_engine.load(sys.argv[1], compile=False, kv_cache_dtype="bfloat16")
before = first.generate([[5, 6, 7]], max_tokens=2, temperature=0)[0].token_ids
second = compile_engine.load(sys.argv[1], compile=False)
assert first.generate([[5, 6, 7]], max_tokens=2, temperature=0)[0].token_ids == before
"""


@pytest.mark.slow
def test_without_a_compiler_a_second_engine_does_not_break_one_that_lacks_a_part(llama_folder, tmp_path):
    for library in Cache().root.glob("kernels-*/*.so"):
        if library.stem != "attention-bfloat16":
            shutil.copytree(library.parent, tmp_path / Cache().root.name / library.parent.name)
    (tmp_path / Cache().root.name).chmod(0o700)
    settings = {"PATH": str(Path(sys.executable).parent), "CXX": "", "COMPILE_ENGINE_CACHE": str(tmp_path)}
    subprocess.run([sys.executable, "-c", TWO_ENGINES, llama_folder], env=os.environ | settings, check=True)


def entries_in(root):
    return {path: path.read_bytes() for path in root.glob("*-*/*") if path.is_file()}


@contextmanager
def limited(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def test_on_a_full_disk_entries_are_used_and_none_is_lost(own_cache, llama_folder):
    before = entries_in(own_cache)
    with limited(resource.RLIMIT_FSIZE, 100), compile_engine.load(llama_folder) as engine:
        stats, completions = engine.stats(), engine.generate(prompts(9), max_tokens=3, **SCORED)
        with pytest.raises(compile_engine.CompileEngineError, match=r"File too large\. Free some space"):
            compile_engine.load(tiny("llama", rms_norm_eps=0.0123, **ONE_LAYER))
    assert (stats.traces, stats.compiles) == (0, 0) and entries_in(own_cache) == before
    assert_matches(pretrained(llama_folder), *completions)
    assert not any(own_cache.glob("scratch-*"))


def test_a_read_only_cache_is_used_and_a_miss_is_built_elsewhere(own_cache, llama_folder):
    """Root may write anywhere, so the refusals come from an audit hook."""
    before, frozen = entries_in(own_cache), [str(own_cache.parent)]

    def refuse(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        writes = writes or event in ("os.mkdir", "os.chmod", "os.rename", "os.remove", "os.rmdir")
        if frozen and writes and str(arguments[0]).startswith(frozen[0]):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    sys.addaudithook(refuse)
    try:
        with warnings.catch_warnings(action="error"), compile_engine.load(llama_folder) as engine:
            assert (engine.stats().traces, engine.stats().compiles) == (0, 0)
        model = tiny("llama", rms_norm_eps=0.0123, **ONE_LAYER)
        with pytest.warns(UserWarning, match="Read-only"), compile_engine.load(model, compile=False) as engine:
            assert_matches(model, *engine.generate(prompts(9), max_tokens=3, **SCORED))
    finally:
        frozen.clear()
    assert entries_in(own_cache) == before


def test_a_cache_that_is_emptied_during_a_build_and_during_a_hit(tmp_path, monkeypatch):
    def build(folder):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        (folder / "file").write_text("built")

    monkeypatch.setenv("COMPILE_ENGINE_CACHE", str(tmp_path / "cache"))
    with Cache().entry("kind", 1, build):
        pass
    with Cache().entry("kind", 1, None) as folder:
        shutil.rmtree(tmp_path / "cache")
        assert (folder / "file").read_text() == "built"


def test_a_source_digest_covers_a_package_with_its_subpackages_or_one_module():
    root = Path(compile_engine.__file__).parent
    assert source_digest("config") == hashlib.sha256((root / "config.py").read_bytes()).hexdigest()
    assert {root / "hf/source.py", root / "hf/trace/export.py"} <= set(_source_files("hf"))


def test_only_the_scratch_folders_of_the_dead_are_removed(tmp_path):
    with scratch_folder(tmp_path) as live:
        (live / "file").touch()
        dead = shutil.copytree(live, f"{live}-dead")
        remove_abandoned(tmp_path)
        assert (live.exists(), os.path.exists(dead)) == (True, False)


def test_the_cache_keeps_its_limit_and_the_command_lists_and_clears_it(tmp_path, monkeypatch, capsys):
    def use(name):
        with Cache().entry("kind", name, lambda folder: (folder / "file").write_bytes(bytes(10**6))):
            time.sleep(0.02)

    monkeypatch.setenv("COMPILE_ENGINE_CACHE", str(tmp_path))
    monkeypatch.setenv("COMPILE_ENGINE_CACHE_GB", "0.0025")
    for name in "abac":
        use(name)
    assert [Cache().has("kind", name) for name in "abc"] == [True, False, True]
    (own := Cache().root / "my notes.txt").touch()
    assert main(["cache"]) == 0 and capsys.readouterr().out.count("1.0 MB") == 2
    assert main(["cache", "clear"]) == 0 and capsys.readouterr().out.startswith("Removed 2 entries")
    assert not Cache().has("kind", "a") and own.exists()
    monkeypatch.setenv("COMPILE_ENGINE_CACHE_GB", "lots")
    assert main(["cache"]) == 1 and "COMPILE_ENGINE_CACHE_GB must be" in capsys.readouterr().err


def test_torchs_own_caches_are_keyed_by_the_version_of_our_ops(llama_folder):
    """Inductor once served code from before an op's argument was renamed, and the start failed."""
    tags = set()

    def backend(graph, inputs):
        tags.add(torch.compiler.config.cache_key_tag)
        return graph.forward

    compile_engine.load(llama_folder, backend=backend).close()
    assert tags == {source_digest("ops")} and not torch.compiler.config.cache_key_tag
