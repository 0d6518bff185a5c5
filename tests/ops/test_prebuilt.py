"""The kernels in a wheel: which library a CPU gets, and that it needs no compiler."""

import os
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from compile_engine.ops.cpu import native, parts, prebuilt

ROOT, DIGEST = Path(__file__).parents[2], "0123456789abcdef" * 4
HASWELL = "sse4_2 avx avx2 fma f16c bmi1 bmi2 abm movbe"
SKYLAKE = f"{HASWELL} avx512f avx512bw avx512cd avx512dq avx512vl"


@pytest.fixture
def chosen(tmp_path, monkeypatch):
    monkeypatch.setattr(prebuilt, "FOLDER", tmp_path / "kernels")
    monkeypatch.delenv(native.FLAGS_VARIABLE, raising=False)
    for name in prebuilt.VARIANTS:
        (folder := prebuilt.FOLDER / f"{name}-{DIGEST[:16]}").mkdir(parents=True)
        (folder / parts.CORE.library_name).touch()

    def choose(features, digest=DIGEST, field="flags"):
        (tmp_path / "cpuinfo").write_text(f"processor\t: 0\n{field}\t\t: {features}\nbugs\t\t: spectre_v1\n\n" * 2)
        folder = prebuilt.best_for_this_cpu(digest, tmp_path / "cpuinfo")
        return folder and folder.name.rpartition("-")[0]

    return choose


@pytest.mark.parametrize(
    ("features", "variant"),
    [
        ("sse4_2 avx f16c", None),
        (HASWELL.replace("fma", "fma4"), None),
        (HASWELL, "avx2"),
        (f"{HASWELL} avx512f avx512cd", "avx2"),
        (f"{HASWELL} avx_vnni", "avx2-vnni"),
        (SKYLAKE, "avx512"),
        (f"{SKYLAKE} avx512_vnni", "avx512-vnni"),
        (f"{SKYLAKE} avx512_vnni avx512_bf16 avx_vnni", "avx512-bf16"),
    ],
)
def test_a_cpu_gets_the_best_library_that_it_can_run(chosen, features, variant):
    assert chosen(features) == variant


def test_a_missing_library_gives_way_to_the_next(chosen):
    shutil.rmtree(prebuilt.FOLDER / f"avx512-{DIGEST[:16]}")
    assert chosen(SKYLAKE) == "avx2"


def test_none_is_for_other_sources_another_system_or_flags_of_the_users(chosen, monkeypatch, tmp_path):
    assert chosen(HASWELL, digest="f" * 64) is None
    assert chosen("fp asimd asimddp", field="Features") is None
    assert prebuilt.best_for_this_cpu(DIGEST, tmp_path / "absent") is None
    monkeypatch.setenv(native.FLAGS_VARIABLE, "-march=x86-64")
    assert chosen(HASWELL) is None


_GENERATE = """
import sys, compile_engine
from compile_engine.ops.cpu import native
with compile_engine.load(sys.argv[1]) as engine:
    print(list(engine.generate([[5, 6, 7]], max_tokens=8, temperature=0)[0].token_ids))
print(native.library._name, native.instruction_set(), native.find_compiler(), sep="\\n")
"""


@pytest.mark.slow
@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="such wheels are for x86 Linux")
def test_a_wheel_brings_its_kernels_to_a_machine_without_a_compiler(llama, llama_folder, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "dist", "*.egg-info"))
    environment = {name: value for name, value in os.environ.items() if name not in ("CXX", native.FLAGS_VARIABLE)}
    make = ["make", "wheel", "VARIANTS=avx2", "READY=", f"BIN={Path(sys.executable).parent}"]
    subprocess.run(make, cwd=source, env=environment | {"PYTHONPATH": str(source)}, check=True)
    (wheel,) = source.glob("dist/*-linux_x86_64.whl")
    zipfile.ZipFile(wheel).extractall(site)
    shutil.rmtree(source)
    environment |= {"PATH": str(tmp_path), "PYTHONPATH": str(site), "COMPILE_ENGINE_CACHE": str(tmp_path / "cache")}
    output = subprocess.check_output([sys.executable, "-c", _GENERATE, llama_folder], cwd=tmp_path, env=environment)
    tokens, library, instructions, compiler = output.decode().splitlines()
    assert Path(library).is_relative_to(site)
    assert (instructions, compiler) == ("AVX2", "None")
    assert tokens == str(list(llama.generate([[5, 6, 7]], max_tokens=8, temperature=0)[0].token_ids))
