"""Compiling takes seconds, so engines and the compile cache are shared by the whole run."""

import gc
import os
from contextlib import contextmanager, nullcontext

import hypothesis
import pytest
import torch

import compile_engine
from compile_engine.cache.store import Cache
from compile_engine.compiler.kernels import load_kernels
from compile_engine.ops.cpu import parts
from tests.models import SMOL, save_tiny

# These tests hold a CPU to float32's tolerance. A GPU's are in gpu/, which runs without this file.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
collect_ignore = ["gpu"]

# Processes that run tests side by side have a core each, and tiny models gain nothing from a second thread.
_ALL_THREADS = torch.get_num_threads()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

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
        load_kernels(Cache(), parts.ALL)
        yield folder


@contextmanager
def _on_all_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(_ALL_THREADS)
    yield
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def kernel_threads(request):
    """The kernels' own tests, and the two shared engines, keep all threads."""
    with _on_all_threads() if request.path.parent.name == "ops" else nullcontext():
        yield


def _load_on_all_threads(model):
    with _on_all_threads():
        engine = compile_engine.load(model)
        engine.stats()  # its thread has then taken its number of workers
    return engine


@pytest.fixture(scope="session")
def smol():
    with _load_on_all_threads(SMOL) as engine:
        yield engine


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    return save_tiny("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def llama(llama_folder):
    with _load_on_all_threads(llama_folder) as engine:
        yield engine
