"""Every example runs, and shows what it says it shows."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
SHOWS = {
    "generate.py": ["Over HTTP: The capital of France is Paris"],
    "two_adapters.py": ["pirate: Arr, matey!", 'json: {"answer":', "{'pirate': 8192, 'json': 16384}"],
}


def test_no_example_is_left_out():
    assert {each.name for each in EXAMPLES.glob("*.py")} == set(SHOWS)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHOWS)
def test_script(name, tmp_path):
    result = subprocess.run([sys.executable, EXAMPLES / name], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for text in SHOWS[name]:
        assert text in result.stdout
