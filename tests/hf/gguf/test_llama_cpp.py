"""Compares with the `llama-tokenize` on PATH. LLAMA_CPP_VOCABULARIES may name a folder of ggml-vocab-*.gguf files."""

import json
import os
import random
import re
import shutil
import subprocess
import unicodedata
from pathlib import Path

import pytest

from compile_engine import UnsupportedModelError
from compile_engine.hf.gguf.splits import SPLITTINGS
from compile_engine.hf.gguf.tokenizer import GGUFText
from compile_engine.quant.gguf_file import read_gguf
from tests.hf.gguf.vocabularies import ENDINGS, TOKENIZED, byte_level, ids_of, write_model

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="needs llama.cpp")]

FOLDER = os.environ.get("LLAMA_CPP_VOCABULARIES")
ATOMS = [*" \n\t\r'sSdD.,/-_12aAZé\u0301ÉЖж中한😀\u200d\u2581½ß", "  ", "\n\n", "'ll", "'RE", " the", "12345", "नमस्ते"]


def llama_cpp(path, text):
    """Returns its token ids for the text, and its end tokens."""
    command = ["llama-tokenize", "--model", str(path), "--ids", "--no-escape", "--stdin"]
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
    if b"unknown pre-tokenizer" in done.stderr:
        pytest.skip("this llama.cpp is older than the pre-tokenizer")
    assert done.returncode == 0, done.stderr[-500:]
    ends = re.findall(rb"EOG token += (\d+)", done.stderr)
    return json.loads(done.stdout), sorted(map(int, ends))


def fuzzed(atoms):
    return "".join(random.Random(0).choices(atoms, k=20_000))


@pytest.mark.parametrize("case", TOKENIZED)
def test_the_expected_ids_are_llama_cpps(case, tmp_path):
    keys, text, expected = TOKENIZED[case]
    assert llama_cpp(write_model(tmp_path / "a.gguf", keys), text)[0] == ids_of(keys, expected)


@pytest.mark.parametrize("case", ENDINGS)
def test_the_expected_end_tokens_are_llama_cpps(case, tmp_path):
    keys, expected = ENDINGS[case]
    assert llama_cpp(write_model(tmp_path / "a.gguf", keys), "a")[1] == sorted(ids_of(keys, expected))


@pytest.mark.parametrize("name", sorted(SPLITTINGS.keys() - {"pixtral"}))  # older builds split it as Llama 3
def test_each_pre_tokenizer(name, tmp_path):
    """With a merge for each pair of ASCII characters, a split in the wrong place shows in the ids."""
    alphabet = "ĠĊĉč'sSdDlRE.,/-_12345aAZthe"
    keys = byte_level(merges=[f"{left} {right}" for left in alphabet for right in alphabet], pre=name)
    path = write_model(tmp_path / "a.gguf", keys)
    text = fuzzed(ATOMS)
    if "&&" in SPLITTINGS[name].patterns[0]:  # older builds, such as 9222, end a cased word at a combining mark
        text = "".join(char for char in text if unicodedata.category(char)[0] != "M")
    assert GGUFText(read_gguf(path)).tokenizer().encode(text) == llama_cpp(path, text)[0]


@pytest.mark.parametrize("path", sorted(Path(FOLDER).glob("*.gguf")) if FOLDER else [], ids=lambda path: path.stem)
def test_its_own_vocabularies(path):
    file = read_gguf(path)
    try:
        tokenizer = GGUFText(file).tokenizer()
    except UnsupportedModelError as error:
        pytest.skip(str(error))
    text = fuzzed([*ATOMS * 10, *list(tokenizer.get_added_vocab())[:30]])
    assert (tokenizer.encode(text), GGUFText(file).generation_fields()["eos_token_id"]) == llama_cpp(path, text)
