"""Every example runs, and shows what it says it shows."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
SHOWS = {
    "generate.py": ["Over HTTP: The capital of France is Paris"],
    "custom_pass.py": ["  steer  ", "layer 12"],
    "profile_steps.py": ["Timeline", "packed_linear"],
    "rejection_sampling.py": ["Round 3:"],
    "two_adapters.py": ["pirate: Arr, matey!", 'json: {"answer":', "{'pirate': 8192, 'json': 16384}"],
}


def test_no_example_is_left_out():
    assert {script.name for script in EXAMPLES.glob("*.py")} == set(SHOWS)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHOWS)
def test_script(name, tmp_path):
    result = subprocess.run([sys.executable, EXAMPLES / name], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for text in SHOWS[name]:
        assert text in result.stdout


@pytest.mark.slow
def test_the_tour(tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(EXAMPLES / "tour.ipynb", 4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=900)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    pages = [output["data"]["text/html"] for output in outputs if output["output_type"] == "execute_result"]
    assert [page.strip()[:4] for page in pages] == ["<tab", "<tab", "<div", "<ifr", "<div"]
    printed = "".join(output.get("text", "") for output in outputs)
    swept = dict(re.findall(r"^([+-]\d\.\d\d) (.*)", printed, re.M))
    assert len(swept) == 8 and len({swept["-1.50"], swept["+0.00"], swept["+1.50"]}) == 3
    assert any("image/png" in output.get("data", ()) for output in outputs) and "layer 23" in pages[-1]
    assert "'long': 32768" in printed and "Paris" in printed
