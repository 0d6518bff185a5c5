"""Two engines have equal block hashes only if they compute equal blocks."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import compile_engine
from compile_engine import passes
from compile_engine.entrypoints.cli import main
from compile_engine.metadata.plan import BLOCK_SIZE
from tests.executor.threads import load_on_threads
from tests.models import prompts, save_tiny, tiny

ONE_LAYER = {"num_hidden_layers": 1}
(PROMPT,) = prompts(2 * BLOCK_SIZE + 1)

# Both this process and a fresh one run it. It leaves the hashes of the blocks that `prompt` has filled in `hashes`.
READ_HASHES = """
def read_hashes(scheduler, executor):
    return sorted(map(repr, scheduler.ranks[0].caches.pool._block_by_key))

engine.generate(prompt, max_tokens=1)
hashes = engine._client.thread.call(read_hashes)
"""
WARM_START = f"""
import json, sys, compile_engine
engine = compile_engine.load(sys.argv[1], compile=False)
assert "transformers" not in sys.modules
prompt = {PROMPT}
{READ_HASHES}
print(json.dumps(hashes))
"""


def hashes_of(engine):
    scope = {"engine": engine, "prompt": PROMPT}
    with engine:
        exec(READ_HASHES, scope)
    assert len(scope["hashes"]) == 2
    return set(scope["hashes"])


def block_hashes(model, **options):
    return hashes_of(compile_engine.load(model, compile=False, **options))


@pytest.fixture
def folder(tmp_path):
    return save_tiny("llama", tmp_path / "model", **ONE_LAYER)


def test_a_cold_start_and_a_warm_one_in_another_process_agree(folder, tmp_path, monkeypatch):
    cold = block_hashes(folder)
    assert main(["compile", folder, "--no-compile"]) == 0
    warm = subprocess.run([sys.executable, "-c", WARM_START, folder], capture_output=True, text=True, check=True)
    assert set(json.loads(warm.stdout)) == cold
    monkeypatch.setenv("COMPILE_ENGINE_CACHE", str(tmp_path / "cache"))
    assert block_hashes(folder) == cold, "a new trace gives the same program"


def test_options_that_leave_the_blocks_as_they_are_change_no_hash(folder):
    options = {"max_num_seqs": 3, "kv_cache_tokens": 512, "served_model_name": "other"}
    assert block_hashes(Path(folder) / ".." / "model", **options) == block_hashes(folder)


def test_other_weights_in_the_same_folder(folder):
    before = block_hashes(folder)
    save_tiny("llama", folder, seed=1, **ONE_LAYER)
    assert not before & block_hashes(folder)


def test_models_in_memory_even_under_the_name_of_a_folder(folder):
    models = [tiny("llama", seed=seed, **ONE_LAYER) for seed in (1, 2)]
    for model in models:
        model.name_or_path = folder
    assert len(set().union(*map(block_hashes, [folder, *models]))) == 3 * 2


@pytest.mark.parametrize(
    "options",
    [{"kv_cache_dtype": "float16"}, {"dtype": "bfloat16"}, {"quantization": "int4"}, {"disable_passes": ["rotation"]}],
    ids=str,
)
def test_other_dtypes_quantization_or_passes(folder, options):
    assert not block_hashes(folder) & block_hashes(folder, **options)


def test_a_users_pass_counts_down_to_its_constants(folder):
    def scaled(factor):
        def scale(graph):
            return passes.append(graph, passes.find_outputs(graph, "*.k_proj"), lambda x: x * torch.tensor([factor]))

        return block_hashes(folder, extra_passes=[scale])

    halved = scaled(0.5)
    assert halved == scaled(0.5)
    assert not halved & scaled(0.6)


def test_other_ranks(folder):
    assert not block_hashes(folder) & hashes_of(load_on_threads(folder, 2))
