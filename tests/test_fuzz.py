"""See fuzz.py."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["schema", "tool", "chat", "batch"])
def test_any_input_is_served_or_refused_within_the_caps(reader):
    command = [sys.executable, "-m", "tests.fuzz", reader, "2000"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert result.returncode == 0, result.stderr[-2000:]
    assert 200 < int(result.stdout) < 2000


@pytest.mark.slow
def test_any_reply_is_read():
    command = [sys.executable, "-m", "tests.fuzz", "reply", "2000"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert (result.returncode, result.stdout) == (0, "2000\n"), result.stderr[-2000:]
