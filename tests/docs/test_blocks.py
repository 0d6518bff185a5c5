"""Every code block of the manual runs as it is written, or is listed in blocks.py with the reason that it cannot."""

import contextlib
import shutil
import tomllib

import pytest
from PIL import Image, ImageDraw
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from tests.docs.blocks import COMMANDS_NOT_RUN, LANGUAGES_NOT_RUN, PAGES, blocks_of, can_run, promised_output, text_of
from tests.docs.reader import Reader
from tests.hf.gguf.files import small, write_gguf
from tests.hf.gguf.vocabularies import byte_level
from tests.models import SMOL
from tests.peft_adapters import save_adapter

RUN_LANGUAGES = ("python", "sh")
PAGES_THAT_RUN = [page for page in PAGES if any(block.language in RUN_LANGUAGES for block in blocks_of(page))]


@pytest.mark.parametrize("page", PAGES)
def test_each_block_is_run_saved_or_listed(page):
    blocks = blocks_of(page)
    assert text_of(page).count("```") == 2 * len(blocks), "a fence was not recognized"
    for block in blocks:
        assert block.file_name or block.language in (*RUN_LANGUAGES, *LANGUAGES_NOT_RUN), block.code
        if block.language == "python":
            compile(block.code, page, "exec")
        if block.language == "toml":
            tomllib.loads(block.code)


def test_each_exception_is_still_needed():
    blocks = [block for page in PAGES for block in blocks_of(page)]
    commands = [command for block in blocks for command in block.commands]
    assert [start for start in COMMANDS_NOT_RUN if not any(command.startswith(start) for command in commands)] == []


@pytest.mark.parametrize("page", [page for page in PAGES if page.startswith("docs/guides/")])
def test_a_guide_begins_with_a_command_that_runs(page):
    assert "```" in text_of(page).partition("\n## ")[0]
    first = next(block for block in blocks_of(page) if not block.file_name)
    assert first.language in RUN_LANGUAGES
    assert all(map(can_run, first.commands))


@pytest.fixture(scope="module")
def users_files(tmp_path_factory):
    """Returns a folder with the files that the manual takes its reader to have."""
    folder = tmp_path_factory.mktemp("users_files")
    for seed, name in enumerate(("sql", "style")):
        save_adapter(AutoModelForCausalLM.from_pretrained(SMOL), folder / name, seed, spread=0.01)
    shutil.copytree(folder / "sql", folder / "adapters/team/sql")
    classifier = AutoModelForSequenceClassification.from_pretrained(SMOL)
    save_adapter(classifier, folder / "mood", spread=0.01, task_type="SEQ_CLS")
    vocabulary = byte_level()
    tiny_llama = small("llama", vocab_size=len(vocabulary["tokenizer.ggml.tokens"]))
    write_gguf(folder / "model.gguf", tiny_llama, keys=vocabulary)
    receipt = Image.new("RGB", (800, 200), "white")
    ImageDraw.Draw(receipt).text((200, 60), "Total: 42", fill="black", font_size=70)
    receipt.save(folder / "receipt.png")
    return folder


def assert_prints(run, code):
    output = run(code)
    for text in promised_output(code):
        assert text in output, code


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES_THAT_RUN)
def test_the_page_runs(page, users_files, tmp_path):
    shutil.copytree(users_files, tmp_path, dirs_exist_ok=True)
    with contextlib.closing(Reader(tmp_path)) as reader:
        for block in blocks_of(page):
            if block.file_name:
                (tmp_path / block.file_name).write_text(block.code)
            elif block.language == "python":
                assert_prints(reader.run_python, block.code)
            elif block.language == "sh":
                for command in filter(can_run, block.commands):
                    assert_prints(reader.run_command, command)
