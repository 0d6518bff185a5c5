"""`compile-engine batch`."""

import gzip
import json
import subprocess
import sys

import pytest
import torch

import compile_engine
from compile_engine.entrypoints.batch import run_batch
from compile_engine.entrypoints.cli import main
from tests.inside import wait_until
from tests.models import SMOL, prompts, tiny


def request(number, **body):
    body = {"prompt": prompts(5, seed=number)[0], "max_tokens": 4, "temperature": 0, "logprobs": 0, **body}
    return json.dumps(
        {"custom_id": f"é{number}", "method": "POST", "url": "/v1/completions", "body": body}, ensure_ascii=False
    )


def rows_in(file):
    return [json.loads(each) for each in file.read_text().splitlines()]


def tokens_in(rows):
    return [
        (each["id"], each["custom_id"], each["response"]["body"]["choices"][0]["logprobs"]["tokens"]) for each in rows
    ]


@pytest.fixture
def run(llama, llama_folder, tmp_path):
    def go(content, name="out.jsonl"):
        (tmp_path / "in.jsonl").write_bytes(content.encode() if isinstance(content, str) else content)
        return main(["batch", llama_folder, str(tmp_path / "in.jsonl"), str(tmp_path / name)])

    return go


def test_chat_in_openais_format(smol, tmp_path):
    body = {"model": SMOL, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 5, "temperature": 0}
    (tmp_path / "in").write_text(
        json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body})
    )
    assert main(["batch", SMOL, str(tmp_path / "in"), str(tmp_path / "out")]) == 0
    (row,) = rows_in(tmp_path / "out")
    assert (row["custom_id"], row["error"], row["response"]["status_code"]) == ("a", None, 200)
    expected = smol.chat(body["messages"], max_tokens=5, temperature=0)[0].text
    assert row["response"]["body"]["choices"][0]["message"]["content"] == expected


def test_files_as_people_save_them(run, tmp_path):
    lines = [request(i) for i in range(3)]
    forms = [
        "\n".join(lines) + "\n",
        "\r\n".join(lines).encode("utf-8-sig"),
        "\n \n\t\n".join(["", *lines, ""]),
        "\r".join(lines),
        b"".join(f"{each}\n".encode("utf-8-sig") for each in lines),
        *("\r\n".join(lines).encode(each) for each in ("utf-16", "utf-16-be")),
    ]
    assert [run(each, f"{i}.jsonl") for i, each in enumerate(forms)] == [0] * len(forms)
    first, *rest = (tokens_in(rows_in(tmp_path / f"{i}.jsonl")) for i in range(len(forms)))
    assert len(first) == 3 and all(each == first for each in rest)


ROWS = [json.loads(request(i)) for i in range(3)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps(ROWS), "JSON array"),
        (json.dumps(ROWS, indent=2), "JSON array"),
        ("[" + ",\n".join(map(json.dumps, ROWS)) + "]", "JSON array"),
        ("\n".join(json.dumps(row, indent=2) for row in ROWS), "span several lines"),
        ("custom_id,prompt\na,b", "no line with a JSON object"),
        (gzip.compress(request(0).encode(), mtime=0), "compressed"),
    ],
    ids=range(6),
)
def test_a_file_that_is_not_json_lines_is_refused_once(run, tmp_path, capsys, content, cause):
    assert run(content) == 1 and cause in capsys.readouterr().err
    assert not (tmp_path / "out.jsonl").exists()


def test_a_bad_line_gives_an_error_row_with_its_number(run, tmp_path, capsys):
    bad = {
        b'{"custom_id": "a", ': "not valid JSON",
        b"[1]": "custom_id",
        request(1).encode("cp1252"): "UTF-8",
        request(2).replace("completions", "images").encode(): "url",
        request(3, n="two").encode(): "n: ",
        request(4, stream=True).encode(): "stream",
        request(5, prompt=[9999]).encode(): "token id",
        request(6, model="absent").encode(): "absent",
        b"[" * 5000: "nested",
        b'"' + b"a" * 2**25 + b'"': "longer than",
    }
    assert run(b"\n\n".join([*bad, request(7).encode()])) == 0
    *errors, good = rows_in(tmp_path / "out.jsonl")
    for i, (row, cause) in enumerate(zip(errors, bad.values(), strict=True)):
        assert row["error"]["message"].startswith(f"Line {2 * i + 1}: ") and cause in row["error"]["message"]
    assert (errors[4]["custom_id"], good["custom_id"], good["error"]) == ("é3", "é7", None)
    assert "11 rows; 10 are errors" in capsys.readouterr().err


def test_after_a_kill_it_finishes_with_no_row_lost_or_doubled(run, llama_folder, tmp_path, capsys):
    content, out = "\n".join(request(i, max_tokens=40) for i in range(600)), tmp_path / "out.jsonl"
    assert run(content, "whole.jsonl") == 0
    command = [
        sys.executable,
        "-m",
        "compile_engine",
        "batch",
        llama_folder,
        tmp_path / "in.jsonl",
        out,
        "--max-num-seqs=1",
    ]
    with subprocess.Popen(command) as process:
        wait_until(lambda: out.exists() and out.read_bytes().count(b"\n") > 2, seconds=120)
        assert run(content) == 1 and "Another run" in capsys.readouterr().err
        process.kill()
    kept = out.read_bytes()[:-30]  # as if it had been killed in the middle of a row
    assert kept.count(b"\n") < 590
    out.write_bytes(kept)
    assert run(content) == 0
    assert out.read_bytes().startswith(kept[: kept.rindex(b"\n")])
    assert tokens_in(rows_in(out)) == tokens_in(rows_in(tmp_path / "whole.jsonl"))
    finished = out.read_bytes()
    assert run(content) == 0 and out.read_bytes() == finished


def test_another_file_is_never_overwritten(run, llama_folder, tmp_path, capsys):
    assert run(request(0)) == 0
    (tmp_path / "notes").write_text("my notes")
    for name in ("out.jsonl", "notes", "in.jsonl"):
        before = request(1).encode() if name == "in.jsonl" else (tmp_path / name).read_bytes()
        assert run(request(1), name) == 1 and (tmp_path / name).read_bytes() == before
    assert run(request(1), "absent/out.jsonl") == 1
    assert len(capsys.readouterr().err.splitlines()) == 5
    (tmp_path / "in.jsonl").write_text(request(0))
    for flag in ("--adapter=a=b", "--quantization=int8"):
        assert main(["batch", llama_folder, str(tmp_path / "in.jsonl"), str(tmp_path / "out.jsonl"), flag]) == 1
        assert "not from this input, model and options" in capsys.readouterr().err


def test_a_failed_step_writes_no_row(llama_folder, tmp_path):
    source, out, fuse = tmp_path / "in", tmp_path / "out", []
    source.write_text("\n".join(map(request, range(6))))

    def fragile(graph, inputs):
        def go(*arguments):
            if fuse and out.stat().st_size:
                raise fuse.pop()
            return graph.forward(*arguments)

        return go

    def load():
        return compile_engine.load(llama_folder, backend=fragile, max_num_seqs=1)

    fuse.append(torch.OutOfMemoryError("no room"))
    with pytest.raises(compile_engine.CompileEngineError, match=r"Stopped at line \d.*no room"):
        run_batch(source, out, "job", load)
    run_batch(source, out, "job", load)
    assert [(each["custom_id"], each["error"]) for each in rows_in(out)] == [(f"é{i}", None) for i in range(6)]


def test_logits_that_are_not_finite_give_an_error_row(tmp_path):
    model = tiny("llama")
    model.model.embed_tokens.weight.data[7] = torch.inf
    (tmp_path / "in").write_text(f"{request(0, prompt=[7])}\n{request(1, prompt=[8], max_tokens=1)}")
    run_batch(tmp_path / "in", tmp_path / "out", "job", lambda: compile_engine.load(model, compile=False))
    assert [each["response"]["status_code"] for each in rows_in(tmp_path / "out")] == [500, 200]


def test_an_embedding_that_is_not_finite_gives_an_error_row(tmp_path):
    model = tiny("llama")
    model.model.embed_tokens.weight.data[7] = torch.inf
    rows = [{"custom_id": i, "url": "/v1/embeddings", "body": {"input": [5, i]}} for i in (6, 7, 8)]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, rows)))
    run_batch(tmp_path / "in", tmp_path / "out", "job", lambda: compile_engine.load(model, compile=False))
    assert [each["response"]["status_code"] for each in rows_in(tmp_path / "out")] == [200, 500, 200]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_file(llama, llama_folder, tmp_path):
    script = "import sys; from compile_engine.entrypoints.cli import main; main(sys.argv[1:]); "
    # Not ru_maxrss, which starts at the peak of the parent.
    script += "print(int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) * 1024)"
    peaks = []
    for count in (3000, 30000):
        (tmp_path / "in").write_text("\n".join([request(0, user="x" * 2000)] * count))
        command = [
            sys.executable,
            "-c",
            script,
            "batch",
            llama_folder,
            tmp_path / "in",
            tmp_path / str(count),
            "--max-num-seqs=32",
        ]
        peaks.append(int(subprocess.check_output(command)))
    assert peaks[1] - peaks[0] < (tmp_path / "in").stat().st_size / 10
