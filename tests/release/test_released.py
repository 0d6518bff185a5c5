"""What a release offered keeps working, and what it stored still opens. Each release's folder was written by itself."""

import json
import shutil
import warnings
from pathlib import Path

import pytest

import compile_engine
from compile_engine.config import OPTIONS
from compile_engine.entrypoints.cli import main
from tests.models import save_tiny, tiny
from tests.peft_adapters import save_adapter
from tests.release.surface import surface


def each_release_with(name):
    releases = sorted(path.parent for path in Path(__file__).parent.glob(f"*/{name}"))
    assert releases
    return pytest.mark.parametrize("release", releases, ids=lambda release: release.name)


# The flags of the command that wrote each `batch_out.jsonl`.
BATCH_FLAGS = {
    "b213c3a": "--no-compile --dtype=float32 --served-model-name=tiny --revision=main",
    "7ffd7d9": "--no-compile --dtype=float --served-model-name=tiny --adapter=tuned=./tuned --generation-config=none "
    '--max-model-len=300 --long-context={"rope_type":"linear","factor":2.0}',
}


@each_release_with("surface.txt")
def test_nothing_documented_is_gone(release):
    assert set((release / "surface.txt").read_text().splitlines()) - surface(main) == set()


@each_release_with("options.json")
def test_the_options_keep_their_defaults(release):
    released = json.loads((release / "options.json").read_text())
    assert {name: repr(OPTIONS[name].default) for name in released} == released


@pytest.mark.parametrize("commit", BATCH_FLAGS)
def test_an_unfinished_batch_resumes(commit, tmp_path, monkeypatch):
    """The release wrote all of `batch_out.jsonl`. Here it was killed in the middle of the third row."""
    monkeypatch.chdir(tmp_path)
    save_tiny("llama", "model")
    save_adapter(tiny("llama"), "tuned")
    release = Path(__file__).with_name(commit)
    rows = (release / "batch_out.jsonl").read_bytes().splitlines(keepends=True)
    Path("out").write_bytes(b"".join(rows[:2]) + rows[2][:60])
    command = ["batch", "model", str(release / "batch_in.jsonl"), "out", *BATCH_FLAGS[commit].split()]
    assert main([*command, "--dtype=float16"]) == 1
    assert main(command) == 0
    resumed = Path("out").read_bytes().splitlines(keepends=True)
    assert resumed[:2] == rows[:2]

    def essence(line):
        row = json.loads(line)
        choices = (row["response"] or {"body": {}})["body"].get("choices", ())
        return row["id"], row["custom_id"], row["error"], [each["logprobs"]["tokens"] for each in choices]

    assert list(map(essence, resumed)) == list(map(essence, rows))
    assert main(command) == 0
    save_tiny("llama", "model", seed=1)
    assert main(command) == 1, "the rows that were added know their weights"


@each_release_with("dump")
def test_a_dump_is_replaced_and_an_edited_file_stays(release, tmp_path):
    folder = shutil.copytree(release / "dump", tmp_path / "dump")
    (folder / "01_tidy.diff").write_text("my notes")
    with warnings.catch_warnings(record=True, action="always") as caught:
        compile_engine.load(tiny("llama", num_hidden_layers=2), compile=False, dump_dir=folder).close()
    assert [each.name for each in folder.glob("*-2.*")] == ["01_tidy-2.diff"]
    assert sum("was edited" in str(each.message) for each in caught) == 1
    assert (folder / "01_tidy.diff").read_text() == "my notes"
    released = json.loads((release / "dump/.compile_engine_dump.json").read_text())
    stages = [each.name.partition("_")[2] for each in folder.iterdir()]  # their numbers move when a pass is added
    assert {name for name in released if name.partition("_")[2] not in stages} == {"15_block_layer_0.py"}
