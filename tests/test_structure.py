"""The source stays small enough to follow: in each folder, and along one request."""

import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

from tests.models import SMOL

ROOT = Path(__file__).parents[1]
PACKAGES = ("compile_engine", "metadata", "ops", "passes", "runner")

# Prints the files in which any thread calls a function, during a streamed chat that is not a server's first.
FOLLOW_A_CHAT = """
import json, sys, threading, time, urllib.request
import compile_engine

files = set()

def note(frame, event, argument):
    if event == "call":
        files.add(frame.f_code.co_filename)

def chat(server, text):
    body = {"messages": [{"role": "user", "content": text}], "stream": True, "max_tokens": 20}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(server.url + "/v1/chat/completions", json.dumps(body).encode(), headers)
    assert urllib.request.urlopen(request).read().endswith(b"[DONE]\\n\\n")

threading.setprofile(note)
with compile_engine.load(sys.argv[1]) as engine, engine.serve(port=0, block=False) as server:
    chat(server, "Hello")
    chat(server, "Hello again")  # the server registers a model's metrics after its first chat has ended
    server._preparing.join()  # a new server builds its token tables, whether or not it is asked anything
    files.clear()
    chat(server, "Tell me a story.")
    time.sleep(0.5)  # its metrics are counted after its last chunk is sent
    print(*list(files), sep="\\n")
"""


def source_files():
    folders = [ROOT / name for name in (*PACKAGES, "benchmarks", "tests")]
    return [path for folder in folders for path in folder.rglob("*") if path.suffix in (".py", ".cpp", ".h")]


def test_no_folder_has_over_20_source_files():
    counts = Counter(path.parent for path in source_files())
    assert {folder: count for folder, count in counts.items() if count > 20} == {}


def test_a_wheel_gets_every_package():
    folders = {path.parent.relative_to(ROOT) for path in source_files() if path.name == "__init__.py"}
    names = {".".join(folder.parts) for folder in folders if folder.parts[0] in PACKAGES}
    installed = {name if name.startswith("compile_engine") else f"compile_engine.{name}" for name in names}
    assert set(tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]) == installed


def test_a_streamed_chat_crosses_at_most_35_files_outside_the_ops(smol):
    printed = subprocess.check_output([sys.executable, "-c", FOLLOW_A_CHAT, SMOL], text=True, cwd=ROOT)
    crossed = {Path(line).resolve() for line in printed.splitlines()} & set(source_files())
    outside_ops = sorted(str(path.relative_to(ROOT)) for path in crossed if not path.is_relative_to(ROOT / "ops"))
    assert {"compile_engine/server/serving.py", "runner/sampler.py"} <= set(outside_ops)
    assert len(outside_ops) <= 35, outside_ops
