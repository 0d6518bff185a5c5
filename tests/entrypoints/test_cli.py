import io
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import openai
import pytest
from transformers import AutoModelForCausalLM

from compile_engine.entrypoints.cli import _read_input, main
from tests.models import SMOL
from tests.peft_adapters import save_adapter

GREEDY = ["--temperature", "0", "--max-tokens", "12"]


def feed(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_generate(smol, capsys):
    assert main(["generate", SMOL, "--json", "Paris is", "Rome is", *GREEDY]) == 0
    expected = smol.generate(["Paris is", "Rome is"], temperature=0, max_tokens=12)
    assert [json.loads(each)["text"] for each in capsys.readouterr().out.splitlines()] == [e.text for e in expected]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_is_read_as_people_save_it(monkeypatch, encoding):
    feed(monkeypatch, "Café\r\nParis is\r\n".encode(encoding))
    assert _read_input() == "Café\nParis is"


def test_generate_reads_its_prompt_from_standard_input(smol, capsys, monkeypatch):
    feed(monkeypatch, "Café\r\nParis is\r\n".encode("utf-16"))
    assert main(["generate", SMOL, *GREEDY]) == 0
    assert capsys.readouterr().out == smol.generate("Café\nParis is", temperature=0, max_tokens=12)[0].text + "\n"


def test_chat_keeps_the_conversation(smol, capsys, monkeypatch):
    feed(monkeypatch, b"My name is Ada.\n\nWhat is my name?\n")
    assert main(["chat", SMOL, *GREEDY]) == 0
    messages = []
    for line in ("My name is Ada.", "What is my name?"):
        messages.append({"role": "user", "content": line})
        messages.append({"role": "assistant", "content": smol.chat(messages, temperature=0, max_tokens=12)[0].text})
    assert capsys.readouterr().out == "".join(each["content"] + "\n" for each in messages[1::2])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "./absent", "hi"], "not a folder"),
        (["generate", SMOL, "hi", "--top-p", "7"], "top_p"),
        (["serve", SMOL, "--max-num-seqs", "0"], "max_num_seqs"),
        (["serve", SMOL, "--port", "x"], "--port"),
        (["sevre"], "sevre"),
    ],
)
def test_a_mistake_prints_one_line(capsys, arguments, cause):
    with pytest.raises(SystemExit) as stopped:
        sys.exit(main(arguments))
    (line,) = capsys.readouterr().err.splitlines()
    assert stopped.value.code and cause in line


def test_generate_with_an_adapter(capsys, smol, tmp_path):
    folder = save_adapter(AutoModelForCausalLM.from_pretrained(SMOL), tmp_path, target_modules=["v_proj"])
    smol.add_adapter("it", folder)
    own, base = smol.generate(["Once upon"] * 2, ["it", None], max_tokens=8, temperature=0)
    smol.remove_adapter("it")
    command = ["generate", SMOL, "Once upon", "--max-tokens=8", "--temperature=0", "--adapter", f"a={folder}"]
    assert main(command) == 0
    assert capsys.readouterr().out == own.text + "\n" != base.text + "\n"
    assert main([*command, "--adapter", f"b={folder}"]) == 1
    assert "--use must name" in capsys.readouterr().err


def test_serve_finishes_its_requests_on_sigterm(smol):
    command = [Path(sys.executable).with_name("compile-engine"), "serve", SMOL, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://\S+/v1", line)))
            stream = openai.OpenAI(base_url=url, api_key="none").completions.create(
                model=SMOL, prompt="Once", max_tokens=100, stream=True, extra_body={"ignore_eos": True}
            )
            next(stream)
            process.send_signal(signal.SIGTERM)
            assert list(stream)[-1].choices[0].finish_reason == "length"
            assert process.wait(30) == 0
            assert re.fullmatch(r".* /v1/completions 200 .* tokens=100\n", process.stderr.read())
        finally:
            process.kill()
