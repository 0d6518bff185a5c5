"""`debug=True`, driven through pdb as a person would."""

import asyncio
import re
import subprocess
import sys

import pytest

import compile_engine
from tests.inside import is_idle
from tests.models import prompts, tiny
from tests.reference import SCORED, assert_matches

SCRIPT = """
import pdb, re, sys, compile_engine
engine = compile_engine.load(sys.argv[1], debug=True, dump_dir=sys.argv[2])
file = re.search(r"layers 0 to 2 +(/.*)", str(engine.explain()))[1]
number = next(i for i, line in enumerate(open(file), 1) if line.lstrip().startswith("silu"))
debugger = pdb.Pdb(nosigint=True, readrc=False)
debugger.rcLines = [f"break {file}:{number}"]
debugger.run("print('RESULT', engine.generate([5, 6, 7, 8, 9], max_tokens=2, temperature=0)[0].token_ids)")
"""


def test_stepping_through_a_prefill_and_a_decode(llama, llama_folder, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    look = ["next", "p 'SHAPE', tuple(silu.shape)", "continue"]
    asking = "p 'RUNNING', sys.modules['__main__'].engine.stats().running"
    commands = ["continue", "import sys", asking, "list", *look * 6]
    result = subprocess.run(
        [sys.executable, tmp_path / "script.py", llama_folder, tmp_path / "dump"],
        input="\n".join(commands) + "\n",
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert re.findall(r"'SHAPE', \(1, (\d), 112\)", result.stdout) == [*"555111"], result.stdout + result.stderr
    assert "'RUNNING', 1" in result.stdout and f"{tmp_path}/dump/debug-" in result.stdout
    assert "model.layers.0.mlp.act_fn" in result.stdout
    assert f"RESULT {llama.generate([5, 6, 7, 8, 9], max_tokens=2, temperature=0)[0].token_ids}" in result.stdout


def test_it_is_the_same_engine_and_depyf_deletes_none_of_the_users_files(llama_folder, tmp_path):
    async def streamed():
        return [piece async for piece in engine.astream([5, 6], max_tokens=3, ignore_eos=True)]

    users_files = [tmp_path / name for name in ("index.html", "poetry.lock", "fx_graph_code_mine.py", "04_rotation.py")]
    for file in users_files:
        file.write_text("mine")
    with pytest.warns(UserWarning, match="It stays"):
        engine = compile_engine.load(llama_folder, debug=True, dump_dir=tmp_path, max_num_batched_tokens=32)
    assert {file.read_text() for file in users_files} == {"mine"}
    with engine:
        compiles = engine.stats().compiles
        assert_matches(tiny("llama"), *engine.generate(prompts(3, 50, 1), max_tokens=4, **SCORED))
        assert len(asyncio.run(streamed())) == 3
        next(engine.stream([1], max_tokens=100))
        assert is_idle(engine) and engine.stats().compiles == compiles == 3
