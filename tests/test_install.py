"""A wheel and a git URL, each in a clean environment, serving from outside the checkout."""

import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import openai
import pytest

from tests.models import SMOL

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_clean_install_serves(source, tmp_path):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run(["git", "clone", "-q", ROOT, tmp_path / "clone"], check=True)
        subprocess.run([sys.executable, "-m", "build", "-o", tmp_path / "dist", tmp_path / "clone"], check=True)
        shutil.rmtree(tmp_path / "clone")
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    venv.create(tmp_path / "env", with_pip=True)
    for each in ("torch==2.13.0", requirement):
        subprocess.run([tmp_path / "env/bin/pip", "install", "-q", each], check=True)
    for name in ("ops", "passes", "metadata", "runner"):
        assert not list((tmp_path / "env").glob(f"lib/*/site-packages/{name}"))
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the module of the user was imported')")
    script = f"import compile_engine; compile_engine.load({SMOL!r}).serve(port=0)"
    command = [tmp_path / "env/bin/python", "-c", script]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://\S+/v1", line)))
            reply = openai.OpenAI(base_url=url, api_key="none").chat.completions.create(
                model=SMOL, messages=[{"role": "user", "content": "What is the capital of France?"}], temperature=0
            )
        finally:
            process.kill()
    shutil.rmtree(tmp_path / "env")
    assert "Paris" in reply.choices[0].message.content
