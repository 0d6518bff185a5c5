"""Only the Hub's own "not found" means that a file is absent. The Hub here is a transport in this process."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

import compile_engine
from compile_engine.frontend import lora_reader
from compile_engine.startup import cold_start
from tests.hf.gguf.files import small, write_gguf
from tests.inside import after
from tests.models import VOCAB, tiny
from tests.peft_adapters import edit_config, save_adapter, with_peft
from tests.reference import SCORED, assert_matches

httpx = getattr(_http, "httpx2", None) or _http.httpx
COMMIT = "c" * 40


class Hub:
    """Serves each folder under `root` as the repository org/NAME. Requests that match `broken` fail."""

    def __init__(self, root):
        self.root, self.broken, self.drops = root, None, False
        self.head = COMMIT  # the files of any other commit are in a subfolder of `root` with its name

    def __call__(self, request):
        path = request.url.path
        if self.broken and re.search(self.broken, path):
            if self.drops:
                raise httpx.ConnectError("The connection was lost.")
            return httpx.Response(503)
        name, rest = re.search(r"org/(\w+)(.*)", path).groups()
        if path.startswith("/api/") and "/tree/" not in rest:
            return httpx.Response(200, json={"id": f"org/{name}", "sha": self.head})
        revision, *parts = rest.split("/")[2:]
        commit = self.head if revision == "main" else revision
        file = Path(self.root, "" if commit == COMMIT else commit, name, *parts)
        headers = {"X-Repo-Commit": commit}
        if path.startswith("/api/") and file.is_dir():
            listed = [{"type": "file", "path": each.name, "size": 1, "oid": "0"} for each in file.iterdir()]
            return httpx.Response(200, json=listed)
        if not file.is_file():
            return httpx.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        content = file.read_bytes()
        return httpx.Response(200, headers=headers | {"ETag": hashlib.sha1(content).hexdigest()}, content=content)


@pytest.fixture
def hub(llama_folder, tmp_path, monkeypatch):
    model = shutil.copytree(llama_folder, tmp_path / "model")
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCAB)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template="{{ messages[0].content }}").save_pretrained(model)
    edit_config(model, "generation_config.json", suppress_tokens=[7])
    (model / "modules.json").write_text(json.dumps([{"type": "sentence_transformers.models.Transformer", "path": ""}]))
    save_adapter(tiny("llama"), tmp_path / "adapter")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(_http.time, "sleep", lambda _: None)
    hub, usual = Hub(tmp_path), _http._GLOBAL_CLIENT_FACTORY
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(hub)))
    yield hub
    huggingface_hub.set_client_factory(usual)


def answer(**options):
    with compile_engine.load("org/model", compile=False, **options) as engine:
        messages = [{"role": "user", "content": "w5"}]
        return engine.chat(messages, logit_bias={7: 100, 8: 50}, max_tokens=1)[0].token_ids


@pytest.mark.parametrize("drops", [False, True], ids=["503", "lost"])
@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja", "tokenizer_config.json"])
def test_a_models_file_in_an_outage(hub, name, drops):
    hub.broken, hub.drops = name, drops
    with pytest.raises(compile_engine.CompileEngineError, match=f"Cannot get {name}"):
        answer()
    hub.broken = None
    assert answer() == [8]


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "chat_template.jinja", "modules.json"])
def test_an_adapters_file_in_an_outage(hub, llama, name):
    hub.broken = f"/{name}"
    with pytest.raises(compile_engine.AdapterError, match=f"Cannot get {name}"):
        llama.add_adapter("it", "org/adapter")
    assert "it" not in llama.adapters


def test_a_repository_with_an_adapter_beside_its_weights_is_refused_like_a_folder(hub, tmp_path):
    shutil.copytree(tmp_path / "adapter", tmp_path / "model", dirs_exist_ok=True)
    with pytest.raises(compile_engine.CompileEngineError, match="holds an adapter"):
        answer()


def test_a_pooling_file_in_an_outage(hub):
    with compile_engine.load("org/model", compile=False) as engine:
        hub.broken = "modules.json"
        with pytest.raises(compile_engine.CompileEngineError, match=r"Cannot get modules\.json"):
            engine.embed("w5")


@pytest.mark.parametrize("drops", [False, True], ids=["503", "lost"])
def test_a_complete_cached_copy_loads_in_an_outage(hub, drops):
    assert answer(adapters={"it": "org/adapter"}) == [8]
    hub.broken, hub.drops = ".", drops
    assert answer(adapters={"it": "org/adapter"}) == [8]


def test_a_gguf_file_by_its_quantization_and_then_in_an_outage(hub, tmp_path):
    (tmp_path / "files").mkdir()
    model = small("llama")
    write_gguf(tmp_path / "files/a-Q4_K_M.gguf", small("llama", seed=1))
    write_gguf(tmp_path / "files/a-Q4_K.gguf", model, split_max_tensors=12)
    for broken in (None, "."):
        hub.broken = broken
        with compile_engine.load("org/files:q4_k", compile=False, matmul_dtype="float32") as engine:
            assert_matches(model, *engine.generate([5, 6], max_tokens=2, **SCORED))
    with pytest.raises(compile_engine.CompileEngineError, match="no GGUF file for 'Q8_0'"):
        compile_engine.load("org/files:Q8_0")


def test_a_revision_that_moves_while_the_files_are_read(hub, tmp_path):
    def push():
        hub.head = later.name

    later = tmp_path / ("d" * 40)
    shutil.copytree(tmp_path / "model", tmp_path / "words")
    for name in ("model", "words"):
        folder = shutil.copytree(tmp_path / "model", later / name)
        tiny("llama", seed=1).save_pretrained(folder)
        (folder / "chat_template.jinja").write_text("w1{{ messages[0].content }}")
    save_adapter(tiny("llama"), later / "adapter", seed=1)
    edit_config(later / "adapter", "generation_config.json", suppress_tokens=[8])
    with after(cold_start, "choose_device", push):
        engine = compile_engine.load("org/model", tokenizer="org/words", compile=False)
    with engine:
        assert_matches(tiny("llama"), *engine.generate([5, 6], max_tokens=2, **SCORED))
        assert engine.chat([{"role": "user", "content": "w5"}], max_tokens=1)[0].prompt_token_ids == [5]
        hub.head = COMMIT
        with after(lora_reader, "open_any_adapter", push):
            engine.add_adapter("it", "org/adapter")
        reference = with_peft(tiny("llama"), tmp_path / "adapter")
        assert_matches(reference, *engine.generate([5, 6], "it", max_tokens=2, **SCORED))
        assert engine.generate([5], "it", logit_bias={8: 100}, max_tokens=1)[0].token_ids == [8]
