"""A batch resumes if, and only if, its rows so far are what this run would have written."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest

from compile_engine.compiler import content_digests
from compile_engine.config import OPTIONS
from compile_engine.entrypoints import batch_job
from compile_engine.entrypoints.cli import main
from compile_engine.hf.files.versions import pin_files
from compile_engine.lora.sizing import numbers_of_given
from tests.entrypoints.test_batch import request, rows_in
from tests.inside import after
from tests.models import save_tiny, tiny
from tests.peft_adapters import edit_config, save_adapter
from tests.text.speaking import tokenizer_of
from tests.text.templates import FAMILIES

pytestmark = pytest.mark.filterwarnings("ignore:The pass run matched nothing")


def run(*flags, folder="job", output="out"):
    files = [f"--adapter=it={folder}/adapter", f"--tokenizer={folder}/words", f"--chat-template={folder}/chat.jinja"]
    return main(["batch", f"{folder}/model", "in", output, "--no-compile", "--kv-cache-tokens=512", *files, *flags])


def answers(output):
    return [row["response"]["body"]["choices"][0]["logprobs"]["tokens"] for row in rows_in(Path(output))]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("batch"))
        save_tiny("llama", "job/model")
        save_adapter(tiny("llama"), "job/adapter")
        tokenizer_of(FAMILIES["Qwen XML"]).save_pretrained("job/words")
        Path("job/chat.jinja").write_text("{{ messages[0].content }}")
        names = ["job/model", "it"] * 2
        Path("in").write_text("\n".join(request(number, model=name) for number, name in enumerate(names)))
        assert run(output="whole") == 0
    return folder


@pytest.fixture
def unfinished(finished, tmp_path, monkeypatch):
    """Two rows and the start of a third, beside a copy of the files. Returns them."""
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "copy"))
    rows = Path("whole").read_bytes().splitlines(keepends=True)
    Path("out").write_bytes(b"".join(rows[:2]) + rows[2][:90])
    return Path("out").read_bytes()


CHANGES = {
    "weights": lambda: save_tiny("llama", "job/model", seed=1),
    "config": lambda: edit_config("job/model", "config.json", rms_norm_eps=0.1),
    "generation config": lambda: edit_config("job/model", "generation_config.json", temperature=0.5),
    "adapter": lambda: save_adapter(tiny("llama"), "job/adapter", seed=1),
    "adapter's config": lambda: edit_config("job/adapter", lora_alpha=1),
    "adapter's template": lambda: Path("job/adapter/chat_template.jinja").write_text("{{ messages }}"),
    "tokenizer": lambda: edit_config("job/words", "tokenizer_config.json", add_bos_token=True),
    "template": lambda: Path("job/chat.jinja").write_text("{{ messages[1].content }}"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_content_is_refused(unfinished, change, capsys):
    CHANGES[change]()
    assert run() == 1 and "have changed since" in capsys.readouterr().err
    assert Path("out").read_bytes() == unfinished


OTHER_RESULTS = {
    "served_model_name": "other",
    "trust_remote_code": None,
    "max_model_len": 8,
    "long_context": '{"rope_type": "linear", "factor": 2}',
    "generation_config": "none",
    "max_capture_bytes": 1,
    "pooling": "cls",
    "dtype": "float16",
    "matmul_dtype": "bfloat16",
    "kv_cache_dtype": "int8",
    "quantization": "int4",
    "extra_passes": "builtins:bool",
    "disable_passes": "round_products",
    "hook_points": "model.norm",
    "warmup_shapes": 8,
    "max_lora_rank": 2,
    "max_images": 0,
    "max_image_pixels": 1,
}


def test_each_option_that_changes_results_is_refused(unfinished, capsys):
    by_content = {"tokenizer", "chat_template", "adapters", "revision"}
    assert OTHER_RESULTS.keys() | by_content | batch_job.RESOURCE_OPTIONS == OPTIONS.keys()
    for name, value in OTHER_RESULTS.items():
        assert run(f"--{name.replace('_', '-')}" + ("" if value is None else f"={value}")) == 1
        assert "not from this input" in capsys.readouterr().err, name


def test_a_moved_and_touched_copy_resumes_with_other_resources(unfinished):
    shutil.copytree("job", "moved", copy_function=shutil.copy)
    shutil.rmtree("job")
    os.chmod("moved/model/model.safetensors", 0o400)
    for name in ("model/README.md", "model/eval_results.json", "model/train.py", "adapter/trainer_state.json"):
        Path("moved", name).write_text("{}")
    assert run("--max-num-seqs=1", "--no-enable-prefix-caching", "--dtype=auto", folder="moved") == 0
    assert Path("out").read_bytes().startswith(unfinished[:-90]) and answers("out") == answers("whole")


def test_a_row_that_is_cut_anywhere_is_dropped_but_another_jobs_is_kept(unfinished, monkeypatch):
    monkeypatch.setattr(batch_job.BatchJob, "load", lambda job, output: 1 / 0)
    first = unfinished[: unfinished.index(b"\n")]
    for length in (1, 15, 25, 45, 60, len(first)):
        Path("out").write_bytes(first[:length])
        with pytest.raises(ZeroDivisionError):
            run()
        assert Path("out").read_bytes() == b""
    Path("out").write_bytes(first)
    assert run("--dtype=float16") == 1 and Path("out").read_bytes() == first


def test_an_edited_pass_is_another_job(unfinished):
    Path("mine.py").write_text("def run(graph):\n    return 0\n")
    assert run("--extra-passes=mine.py:run", output="new") == run("--extra-passes=./mine.py:run", output="new") == 0
    Path("mine.py").write_text("def run(graph):\n    return 1\n")
    assert run("--extra-passes=mine.py:run", output="new") == 1


@pytest.mark.parametrize("change", ["weights", "adapter", "link", "chmod"])
def test_the_engine_runs_on_the_files_that_were_hashed(unfinished, change):
    def deploy():
        shutil.copytree("first", "second")
        os.remove("job")
        os.symlink("second", "job")
        CHANGES["weights"]()
        CHANGES["adapter"]()

    os.rename("job", "first")
    os.symlink("first", "job")
    harmless = {"link": deploy, "chmod": lambda: os.chmod("job/adapter/adapter_config.json", 0o400)}
    with after(batch_job.BatchJob, "identity", (CHANGES | harmless)[change]):
        assert run() == (change not in harmless)
    assert answers("out") == answers("whole")[: 4 if change in harmless else 2]


def test_a_gpu_reserves_memory_for_a_pinned_adapter(finished):
    folder = finished / "job/adapter"
    assert numbers_of_given({"it": pin_files(folder)}, 1) == numbers_of_given({"it": folder}, 1) > 1000


def test_large_files_are_hashed_once_and_again_after_any_write(tmp_path, monkeypatch):
    hashed, hash_file = [], content_digests._hash
    monkeypatch.setattr(content_digests, "_QUICK_BYTES", 0)
    monkeypatch.setattr(content_digests, "_hash", lambda stamp: hashed.append(stamp) or hash_file(stamp))
    file = tmp_path / "model.safetensors"
    for count, content in enumerate((b"first", b"other"), 1):
        file.write_bytes(content)
        os.utime(file, (1, 1))
        # Stored outputs depend on how this is made.
        listing = json.dumps([["model.safetensors", hashlib.sha256(content).hexdigest()]])
        expected = hashlib.sha256(listing.encode()).hexdigest()[:32]
        assert [content_digests.content_digest(pin_files(tmp_path)) for _ in range(2)] == [expected] * 2
        assert len(hashed) == count
