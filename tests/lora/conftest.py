import pytest

import compile_engine
from tests.models import tiny
from tests.peft_adapters import save_adapter


@pytest.fixture
def engine(llama, llama_folder):
    """The compiled tiny Llama, from the cache."""
    with compile_engine.load(llama_folder, max_num_batched_tokens=48) as each:
        yield each


@pytest.fixture
def folder(tmp_path):
    return save_adapter(tiny("llama"), tmp_path / "my adapter ü")
