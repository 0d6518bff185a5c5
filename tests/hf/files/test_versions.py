"""A result comes from one version of the files, whatever happens to them during a start and after it."""

import importlib
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

import compile_engine
from compile_engine import AdapterError, CompileEngineError, RequestError
from compile_engine.cache.store import Cache
from compile_engine.compiler.stored_manifest import identify, read_manifest
from compile_engine.config import EngineConfig
from compile_engine.engine.background import CompileJob
from compile_engine.entrypoints.cli import main
from compile_engine.frontend import lora_reader
from compile_engine.hf import source as model_source
from compile_engine.hf.files.listing import settings_files
from compile_engine.hf.files.versions import pin_files
from compile_engine.hf.pinned_model import pin_model
from compile_engine.replicas.lora_snapshot import LoRASnapshot
from compile_engine.replicas.portable_model import prepare_model
from compile_engine.startup import cold_start, precompile, storing
from tests.hf.gguf.files import small, write_gguf
from tests.inside import after
from tests.models import VOCAB, prompts, tiny
from tests.peft_adapters import edit_config, save_adapter, with_peft
from tests.reference import SCORED, assert_matches

SMALL = {"compile": False, "kv_cache_tokens": 512}
CHAT = [{"role": "user", "content": "5"}]


def model_of(version):
    rope_parameters = {"rope_type": "default", "rope_theta": 100.0 * version}
    return tiny("llama", seed=version, num_hidden_layers=1, rope_parameters=rope_parameters)


def save_version(version, folder):
    """Every file differs between versions, and has the same size."""
    model_of(version).save_pretrained(folder, max_shard_size="150KB")
    words = Tokenizer(models.WordLevel({f"w{(i + version) % VOCAB}": i for i in range(VOCAB)}, "w0"))
    template = "w" + str(version) + "{{ messages[0].content }}"
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)
    edit_config(folder, "generation_config.json", suppress_tokens=[version])
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for path, kind in kinds.items()]
    Path(folder, "modules.json").write_text(json.dumps(modules))
    Path(folder, "1_Pooling").mkdir()
    edit_config(folder, "1_Pooling/config.json", pooling_mode=["max", "cls"][version - 1])


def assert_is_version(engine, version):
    model, (prompt,) = model_of(version), prompts(30)
    assert_matches(model, *engine.generate(prompt, max_tokens=2, **SCORED))
    (answer,) = engine.chat(CHAT, max_tokens=1, logit_bias={1: 90, 2: 90}, ignore_eos=True)
    assert (answer.prompt_token_ids, answer.token_ids) == ([10 * version + 5 - version], [3 - version])
    assert engine.generate("w5", max_tokens=1)[0].prompt_token_ids == [5 - version]
    hidden = model.model(torch.tensor([prompt])).last_hidden_state[0].detach()
    torch.testing.assert_close(engine.embed(prompt)[0], [hidden.amax(0), hidden[0]][version - 1], atol=1e-4, rtol=0)


@pytest.fixture
def versions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for version in (1, 2):
        save_version(version, f"v{version}")


def point(link, target):
    os.symlink(target, "next")
    os.replace("next", link)


def link_each_file(folder, source):
    """As Kubernetes mounts a volume: each name leads through one link, which a deployment repoints."""
    os.mkdir(folder)
    point(f"{folder}/..data", f"../{source}")
    for name in os.listdir(source):
        os.symlink(f"..data/{name}", f"{folder}/{name}")


def overwrite_keeping_times(source, target):
    for file in Path(source).rglob("*.*"):
        old = Path(target, file.relative_to(source))
        status = old.stat()
        old.write_bytes(file.read_bytes().ljust(status.st_size))
        os.utime(old, ns=(status.st_atime_ns, status.st_mtime_ns))


# After the config is read, after the tokenizer is, and just before the weights are packed.
MOMENTS = {"open_model": cold_start, "load_tokenizer": model_source, "load_model_kernels": storing}


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("link", ["latest", "latest/..data"])
def test_a_link_that_moves_during_a_start_and_a_rollback(versions, link, moment):
    prefix = "../" * link.count("/")
    if prefix:
        link_each_file("latest", "v1")
    else:
        point("latest", "v1")
    with after(MOMENTS[moment], moment, lambda: point(link, f"{prefix}v2")):
        engine = compile_engine.load("./latest", **SMALL)
    with engine:
        assert_is_version(engine, 1)
        assert repr(engine) == "<Engine './latest'>"
    for version in (1, 2) if moment == "load_model_kernels" else ():
        point(link, f"{prefix}v{version}")
        with compile_engine.load("./latest", **SMALL) as engine:
            assert_is_version(engine, version)


@pytest.mark.parametrize("moment", MOMENTS)
def test_files_replaced_during_a_start_are_refused_and_nothing_is_stored(versions, moment):
    stored = set(Cache().root.glob("weights-*/"))
    with (
        after(MOMENTS[moment], moment, lambda: shutil.copytree("v2", "v1", dirs_exist_ok=True)),
        pytest.raises(CompileEngineError, match=r"The files of \./v1 changed while"),
    ):
        compile_engine.load("./v1", **SMALL)
    assert set(Cache().root.glob("weights-*/")) <= stored


def test_a_link_that_all_files_lie_behind_is_read_once(versions):
    link_each_file("latest", "v1")
    readlink = os.readlink

    def read_and_deploy(path):
        target = readlink(path)
        if Path(path).name == "..data":
            point(path, "../v2" if target == "../v1" else "../v1")
        return target

    with mock.patch.object(os, "readlink", read_and_deploy):
        stamps = pin_files("latest").stamps
    assert len(stamps) > 5 and stamps == pin_files("v1").stamps


def test_a_start_in_the_middle_of_repointing_each_file_is_refused(versions):
    def deploy(version, names):
        for name in names:
            point(f"latest/{name}", f"../v{version}/{name}")

    os.mkdir("latest")
    deploy(1, os.listdir("v1"))
    deploy(2, ["config.json"])
    with (
        after(cold_start, "open_model", lambda: deploy(2, os.listdir("v2"))),
        pytest.raises(CompileEngineError, match="changed while"),
    ):
        compile_engine.load("./latest", **SMALL)


def test_a_rewrite_that_keeps_sizes_and_times_is_never_missed(versions):
    for name in ("tokenizer.json", "1_Pooling/config.json"):
        assert Path("v1", name).stat().st_size == Path("v2", name).stat().st_size
    shutil.copytree("v1", "model")
    with after(cold_start, "build_spec", lambda: overwrite_keeping_times("v2", "model")):
        engine = compile_engine.load("./model", **SMALL)
    with engine:
        overwrite_keeping_times("v1", "model")
        assert_is_version(engine, 2)
    with compile_engine.load("./model", **SMALL) as engine:
        assert_is_version(engine, 1)


def test_a_chmod_a_backup_and_a_growing_log_do_not_disturb_a_start(versions):
    def housekeeping():
        shutil.copytree("v1", "backup", copy_function=os.link)
        os.chmod("v1/config.json", 0o400)
        for name in ("log.txt", "trainer_state.json", "README.md", "._config.json"):
            Path("v1", name).write_text("more")

    with after(cold_start, "build_spec", housekeeping), compile_engine.load("./v1", **SMALL) as engine:
        assert_is_version(engine, 1)


def test_a_start_is_warm_after_a_chmod_but_not_after_a_rewrite(versions):
    def is_warm():
        return read_manifest(Cache(), identify("./v1", EngineConfig.parse(SMALL))) is not None

    assert main(["compile", "./v1", "--no-compile"]) == 0 and is_warm()
    shard = min(Path("v1").glob("*.safetensors"))
    os.link(shard, "backup")
    os.chmod(shard, 0o600)
    assert is_warm()
    status = shard.stat()
    shard.write_bytes(Path("v2", shard.name).read_bytes())
    os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert shard.stat().st_size == status.st_size and not is_warm()


def test_a_separate_tokenizer_and_template_behind_links(versions):
    def deploy():
        point("tokenizer", "v2")
        point("template", "v2/chat_template.jinja")

    point("tokenizer", "v1")
    point("template", "v1/chat_template.jinja")
    with after(cold_start, "open_model", deploy):
        engine = compile_engine.load("./v1", tokenizer="./tokenizer", chat_template="./template", **SMALL)
    with engine:
        assert_is_version(engine, 1)


@pytest.mark.parametrize("layout", ["a link to the first part", "a link for each part"])
def test_a_split_gguf_file_behind_links(tmp_path, monkeypatch, layout):
    monkeypatch.chdir(tmp_path)
    references = [small("llama", seed=seed) for seed in (0, 1)]
    for number, model in enumerate(references):
        os.mkdir(f"v{number}")
        write_gguf(Path(f"v{number}/m.gguf"), model, split_max_tensors=12)
    parts = sorted(os.listdir("v0"))
    links = {"current.gguf": parts[0]} if layout == "a link to the first part" else {part: part for part in parts}
    if len(links) > 1:  # as in the Hub's cache, where the targets have other names
        links = {part: f"blob{number}" for number, part in enumerate(parts)}
        for file in Path().glob("v?/*"):
            file.rename(file.with_name(links[file.name]))

    def deploy(number):
        for link, target in links.items():
            point(link, f"v{number}/{target}")

    deploy(0)
    for model in references:
        with after(cold_start, "choose_device", lambda: deploy(1)):
            engine = compile_engine.load(min(links), matmul_dtype="float32", **SMALL)
        with engine:
            assert_matches(model, *engine.generate([5, 6], max_tokens=2, **SCORED))


def test_messages_name_what_the_user_typed(versions):
    link_each_file("latest", "v1")
    os.remove("v1/modules.json")
    with compile_engine.load("./latest", **SMALL) as engine, pytest.warns(match=r"^\./latest has no modules\.json"):
        engine.embed([5, 6])
    os.remove(min(Path("v1").glob("*.safetensors")))
    with pytest.raises(CompileEngineError, match=r"^\./latest lacks the shard"):
        compile_engine.load("./latest", **SMALL)


def test_an_engine_no_longer_needs_its_files(versions):
    adapter = save_adapter(model_of(1), "adapter")
    with compile_engine.load("./v1", **SMALL) as engine:
        os.rename("v1", "gone")
        os.rename("v2", "v1")
        shutil.rmtree("gone")
        assert_is_version(engine, 1)
        engine.add_adapter("it", adapter)
        assert_matches(with_peft(model_of(1), adapter), *engine.generate([5, 6], "it", max_tokens=2, **SCORED))
        assert "./v1" in repr(engine.explain())


WARM = """
import json, shutil, sys, compile_engine
engine = compile_engine.load("./llava", compile=False, kv_cache_tokens=512)
assert "transformers" not in sys.modules
shutil.rmtree("llava")
shutil.rmtree(sys.argv[1])
(answer,) = engine.chat([json.loads(sys.argv[2])], max_tokens=2, temperature=0, logprobs=0)
print(json.dumps([answer.logprobs, engine.embed("Hi").tolist()]))
"""


@pytest.fixture
def llava(tmp_path, monkeypatch):
    """Returns a chat about an image, and leaves the model in ./llava."""
    image = pytest.importorskip("PIL.Image")
    monkeypatch.chdir(tmp_path)
    importlib.import_module("tests.zoo.image_models").save_tiny("llava", "llava")
    image.new("RGB", (40, 30), "red").save("red.png")
    return [{"role": "user", "content": [{"type": "image", "image": "red.png"}, {"type": "text", "text": "What?"}]}]


@pytest.mark.filterwarnings("ignore:.*has no modules.json", "ignore:The pass .* matched nothing")
@pytest.mark.parametrize("start", ["cold", *(pytest.param(x, marks=pytest.mark.slow) for x in ("not stored", "warm"))])
def test_the_first_image_after_the_files_are_gone(llava, start):
    def ask(engine):
        return [engine.chat(llava, max_tokens=2, temperature=0, logprobs=0)[0].logprobs, engine.embed("Hi").tolist()]

    with compile_engine.load("./llava", **SMALL) as engine:
        expected = ask(engine)
    if start == "warm":
        assert main(["compile", "./llava", "--no-compile"]) == 0
        (entry,) = (file.parent for file in _encoder_files())
        command = [sys.executable, "-c", WARM, entry, json.dumps(llava[0])]
        assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout) == expected
        return
    options = {"extra_passes": [lambda graph: 0]} if start == "not stored" else {}
    with compile_engine.load("./llava", **SMALL, **options) as engine:
        Path("llava/model.safetensors").write_bytes(b"")
        shutil.rmtree("llava")
        for file in _encoder_files():
            file.unlink()
        assert ask(engine) == expected


def _encoder_files():
    files = Cache().root.glob("weights-*/encoder.pickle")
    return [file for file in files if os.fsencode(Path.cwd()) in file.read_bytes()]


def test_an_encoder_that_is_damaged_in_the_cache_is_never_run(llava):
    with compile_engine.load("./llava", **SMALL) as engine:
        (file,) = _encoder_files()
        with open(file, "r+b") as stream:
            stream.seek(-2000, os.SEEK_END)
            stream.write(bytes(1000))
        with pytest.raises(RequestError, match="damaged in the compile cache"):
            engine.chat(llava, max_tokens=1)
    with compile_engine.load("./llava", **SMALL) as engine:
        assert engine.chat(llava, max_tokens=1)[0].token_ids


def test_a_checkpoint_without_its_encoder_still_serves_text(llava):
    tensors = {
        name: each.clone() for name, each in load_file("llava/model.safetensors").items() if "vision" not in name
    }
    save_file(tensors, "llava/model.safetensors")
    with compile_engine.load("./llava", **SMALL) as engine:
        assert engine.generate("Hi", max_tokens=1)[0].token_ids
        with pytest.raises(RequestError, match="weights are missing"):
            engine.chat(llava, max_tokens=1)


@pytest.mark.parametrize("change", ["link", "files"])
def test_the_background_compiler_stores_only_the_engines_version(versions, monkeypatch, change):
    point("latest", "v1")
    config, compiled = EngineConfig.parse(SMALL), []
    job = pickle.dumps(CompileJob("the spec", config, pin_model("./latest", config)))
    if change == "link":
        point("latest", "v2")
    else:
        shutil.copytree("v2", "v1", dirs_exist_ok=True)
    monkeypatch.setattr(precompile, "_compile", lambda spec, cache: compiled.append(spec))
    before = set(Cache().root.glob("manifest-*/"))
    precompile.run(pickle.loads(job))
    stored = [(folder / "manifest.pickle").read_bytes() for folder in set(Cache().root.glob("manifest-*/")) - before]
    assert compiled == ["the spec"]
    assert [b"/v1/config.json" in each for each in stored] == ([True] if change == "link" else [])


@pytest.mark.slow
def test_ranks_read_the_version_that_was_traced(versions):
    link_each_file("latest", "v1")
    with after(cold_start, "build_spec", lambda: point("latest/..data", "../v2")):
        engine = compile_engine.load("./latest", tensor_parallel_size=2, **SMALL)
    with engine:
        assert_is_version(engine, 1)


def test_a_replica_that_restarts_has_the_first_version_or_none(versions):
    def restart():
        portable, config = pickle.loads(sent)
        with compile_engine.Engine(portable.start(config)) as engine:
            assert_is_version(engine, 1)
            assert repr(engine) == "<Engine './latest'>"

    point("latest", "v1")
    sent = pickle.dumps(prepare_model("./latest", EngineConfig.parse(SMALL))[:2])
    point("latest", "v2")
    os.chmod("v1/config.json", 0o400)
    restart()
    os.rename("v1", "elsewhere")
    with pytest.raises(CompileEngineError, match="no longer has the files that the engine was started with"):
        restart()
    point("latest", shutil.copytree("elsewhere", "copy"))  # as another machine has it
    restart()


def test_check_compares_with_the_version_that_it_loaded(versions):
    for version in (1, 2):
        save_adapter(model_of(1), f"a{version}", seed=version)
    point("latest", "v1")
    point("adapter", "a1")

    def deploy():
        point("latest", "v2")
        point("adapter", "a2")

    with after(lora_reader, "pack_adapter", deploy):
        assert compile_engine.check("./latest", tokens=10, adapters={"it": "./adapter"}, **SMALL)


@pytest.mark.parametrize("link", ["latest", "latest/..data"])
def test_an_adapter_is_read_from_one_version(llama_folder, tmp_path, monkeypatch, link):
    monkeypatch.chdir(tmp_path)
    for version in (1, 2):
        save_adapter(tiny("llama"), f"a{version}", seed=version, lora_alpha=8 * version)
        edit_config(f"a{version}", "generation_config.json", suppress_tokens=[version])
    prefix, reference = "../" * link.count("/"), with_peft(tiny("llama"), "a1")
    if prefix:
        link_each_file("latest", "a1")
    else:
        point("latest", "a1")
    snapshot = LoRASnapshot.of("./latest", "it", None)
    with compile_engine.load(llama_folder, **SMALL) as engine:

        def assert_is_first():
            assert_matches(reference, *engine.generate(prompts(9), "it", max_tokens=2, **SCORED))
            assert engine.generate([5], "it", max_tokens=1, logit_bias={1: 90, 2: 90})[0].token_ids == [2]

        with after(lora_reader, "open_any_adapter", lambda: point(link, f"{prefix}a2")):
            engine.add_adapter("it", "./latest")
        assert engine.adapters["it"].source == snapshot.saved.location == "./latest"
        assert_is_first()
        with (
            after(lora_reader, "open_any_adapter", lambda: shutil.copytree("a1", "a2", dirs_exist_ok=True)),
            pytest.raises(AdapterError, match=r"The files of \./latest changed"),
        ):
            engine.add_adapter("it", "./latest")
        assert_is_first()
        shutil.rmtree("a1")
        with snapshot.opened() as checkpoint:
            engine.add_adapter("it", checkpoint)
        assert_is_first()


def test_weights_that_nothing_reads_are_no_part_of_a_version(llama_folder, tmp_path):
    folder = shutil.copytree(llama_folder, tmp_path / "model")
    before = pin_files(folder)
    for name in ("consolidated", "optimizer", "0000100_adapters"):
        (folder / f"{name}.safetensors").touch()
    assert pin_files(folder) == before


def test_a_config_that_names_another_file_of_weights_is_refused(llama_folder, tmp_path):
    folder = shutil.copytree(llama_folder, tmp_path / "model")
    save_file(tiny("llama", seed=1).state_dict(), folder / "other.safetensors")
    edit_config(folder, "config.json", transformers_weights="other.safetensors")
    with pytest.raises(CompileEngineError, match="transformers_weights"):
        compile_engine.load(folder, compile=False)


def test_the_files_of_all_of_transformers_tokenizers_count(tmp_path):
    names = set()
    for module in Path(transformers.__file__).parent.rglob("tokenization_*.py"):
        for table in re.findall(r"VOCAB_FILES_NAMES = \{(.*?)\}", module.read_text(), re.S):
            names |= set(re.findall(r': "([^"]+)"', table))
    for name in names:
        (tmp_path / name).touch()
    assert len(names) > 15 and set(settings_files(tmp_path)) == names
