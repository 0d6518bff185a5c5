"""Compiling takes seconds, so engines and the compile cache are shared by the whole run."""

import gc
import os

import hypothesis
import pytest

import compile_engine
from compile_engine.cache.store import Cache
from compile_engine.compiler.loader import load_kernels
from tests.models import SMOL, save_tiny

# These tests hold a CPU to float32's tolerance. A GPU's are in gpu/, which runs without this file.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
collect_ignore = ["gpu"]

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    """A full collection takes 0.3 s over torch's and transformers' objects, and tracing causes many."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def compile_cache(pytestconfig):
    """Kept between runs, in pytest's cache unless COMPILE_ENGINE_CACHE names one. --cache-clear empties it."""
    with pytest.MonkeyPatch.context() as patch:
        folder = os.environ.get("COMPILE_ENGINE_CACHE") or str(pytestconfig.cache.mkdir("compile_engine"))
        patch.setenv("COMPILE_ENGINE_CACHE", folder)
        patch.delenv("COMPILE_ENGINE_DUMP", raising=False)
        load_kernels(Cache())
        yield folder


@pytest.fixture(scope="session")
def smol():
    with compile_engine.load(SMOL) as engine:
        yield engine


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    return save_tiny("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def llama(llama_folder):
    with compile_engine.load(llama_folder) as engine:
        yield engine
