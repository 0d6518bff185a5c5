"""This module runs tests in a process of their own, for other libraries or another build of the kernels."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import pytest


def run_nested_suite(subtests, arguments, environment, program=("-m", "pytest")):
    """Runs pytest, which must pass some test and fail none. Each of its skips becomes a skipped subtest."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.xml"
        command = [sys.executable, *program, "-q", f"--junitxml={report}", *arguments]
        result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-1000:]
        cases = ElementTree.parse(report).findall(".//testcase")
    skipped = [case for case in cases if case.find("skipped") is not None]
    for case in skipped:
        name = f"{case.get('classname')}.{case.get('name')}"
        with subtests.test(name):
            pytest.skip(f"{name}: {case.find('skipped').get('message')}")
    assert len(skipped) < len(cases), "the nested suite skipped every test"
