"""Replicas and ranks on a real Ray, which is started on loopback with its probes off."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import openai
import psutil
import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

import compile_engine
from compile_engine import AdapterError, CompileEngineError, RequestError
from compile_engine.entrypoints.cli import main
from tests.executor.parity import assert_long_adapters_in_both_splits
from tests.inside import is_idle, wait_until
from tests.models import VOCAB, prompts, tiny
from tests.peft_adapters import edit_config, save_adapter, trained, with_peft
from tests.reference import SCORED, assert_matches, pretrained
from tests.server.wire import fetch

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::ray")]
SMALL = {"compile": False, "kv_cache_tokens": 8192}


def on_each(engine, function):
    """Calls it on each replica, with an Engine over that replica's client."""

    def call(client):
        own = compile_engine.Engine(client)
        own._finalizer.detach()
        return function(own)

    return engine._client.wait(engine._client.supervisor.call_all(call))


def pids_of(engine):
    return on_each(engine, lambda _: os.getpid())


def assert_on_loopback():
    for process in psutil.Process().children(recursive=True):
        try:
            addresses = {end.ip for each in process.net_connections() for end in (each.laddr, each.raddr) if end}
            assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}, process.cmdline()
            assert "dashboard.py" not in " ".join(process.cmdline()), "it would ask the clouds' metadata addresses"
        except psutil.NoSuchProcess:
            pass


@pytest.fixture(scope="class")
def engine(llama_folder):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCAB)}, "w0"))
    options = {"max_num_seqs": 4, "tokenizer": PreTrainedTokenizerFast(tokenizer_object=words), **SMALL}
    before = set(psutil.Process().children(recursive=True))
    with compile_engine.load(llama_folder, data_parallel_size=2, **options) as each:
        yield each
        ours = set(psutil.Process().children(recursive=True)) - before
    assert ours
    wait_until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in ours))


class TestTwoReplicas:
    def test_the_python_calls(self, engine, llama):
        batch = prompts(5, 30, 1, 12, 7)
        completions = engine.generate(batch, max_tokens=4, n=2, **SCORED)
        assert [(each.index, each.prompt_token_ids) for each in completions] == [(i, batch[i // 2]) for i in range(10)]
        assert_matches(tiny("llama"), *completions)
        assert all(on_each(engine, lambda each: each._client.snapshot().kv_blocks_touched)), "both had work"
        expected, greedy = completions[0].token_ids, {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
        assert [token for each in engine.stream(batch[0], **greedy) for token in each.token_ids] == expected

        async def streamed():
            return [token async for each in engine.astream(batch[0], **greedy) for token in each.token_ids]

        assert asyncio.run(streamed()) == expected
        assert torch.allclose(engine.embed(batch), llama.embed(batch), atol=1e-4)
        with pytest.raises(RequestError, match="Prompt 4 is empty"):
            engine.generate([*batch[:4], []])
        with pytest.raises(RequestError, match="no adapter 'absent'"):
            engine.stream(batch[0], adapter="absent")
        for _ in engine.stream(batch[0], max_tokens=250, ignore_eos=True):
            break
        wait_until(lambda: is_idle(engine))
        assert "paged_attention" in str(engine.explain())
        assert_on_loopback()

    def test_adapter_changes_reach_both(self, engine, tmp_path):
        adapted = trained(tiny("llama"))
        engine.add_adapter("it", adapted)
        broken = save_adapter(tiny("llama"), tmp_path, seed=1)
        edit_config(broken, r=5)
        with pytest.raises(AdapterError, match=f"{tmp_path}.*has the shape"):
            engine.add_adapter("it", broken)
        for completions in on_each(engine, lambda each: each.generate([5, 6, 7], "it", max_tokens=3, **SCORED)):
            assert_matches(adapted, *completions)
        engine.remove_adapter("it")
        assert on_each(engine, lambda each: each.adapters) == [{}, {}] and engine.adapters == {}

    def test_one_is_killed_under_load(self, engine, tmp_path):
        folder = save_adapter(tiny("llama"), tmp_path / "long")
        edit_config(folder, context_length=512)
        reference = with_peft(tiny("llama", rope_parameters={"rope_type": "linear", "factor": 2.0}), folder)
        engine.add_adapter("long", folder)
        shutil.rmtree(folder)
        victim, survivor = pids_of(engine)
        on_each(engine, lambda each: each.generate(prompts(40) * 2, max_tokens=1))  # a prefix hit on each replica
        with engine.serve(port=0, block=False) as server, ThreadPoolExecutor(48) as pool:
            client, begun = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0), threading.Event()

            def ask(seed):
                """Whether it began, and how many tokens it got."""
                options = {"prompt": prompts(9, seed=seed)[0], "max_tokens": 200, "extra_body": {"ignore_eos": True}}
                if seed % 2:
                    return True, client.completions.create(model="long", **options).usage.completion_tokens
                chunks = []
                try:
                    for chunk in client.completions.create(model="long", stream=True, logprobs=0, **options):
                        chunks.append(chunk)
                        begun.set()
                except openai.APIError as error:
                    assert "died" in str(error)
                    return bool(chunks), None
                return True, sum(len(each.choices[0].logprobs.tokens) for each in chunks)

            futures = [pool.submit(ask, seed) for seed in range(48)]
            begun.wait(60)
            wait_until(lambda: min(on_each(engine, lambda each: each.stats().waiting)) > 4)
            hits_before = engine.stats().prefix_hit_tokens
            psutil.Process(victim).kill()
            outcomes = [each.result(120) for each in futures]
            assert set(outcomes) <= {(True, 200), (True, None)}, "only a stream that had begun may be cut"
            assert outcomes.count((True, None)) <= 4
            wait_until(lambda: len(pids_of(engine)) == 2, 120)
            assert survivor in pids_of(engine) and victim not in pids_of(engine)
            assert engine.stats().prefix_hit_tokens >= hits_before >= 2 * 32
            for completions in on_each(engine, lambda each: each.generate([5] * 300, "long", max_tokens=2, **SCORED)):
                assert_matches(reference, *completions)
            assert [each.max_model_len for each in client.models.list()] == [256, 512]
            assert client.post("/../tokenize", body={"prompt": "Hello"}, cast_to=object)["count"] == 1
            with urlopen(f"{server.url}/metrics") as response:
                assert b'compile_engine_answers_total{model="long",outcome="length"} 4' in response.read()


def test_ranks_as_actors_and_the_death_of_one(llama_folder, tmp_path):
    options = {"tensor_parallel_size": 2, "micro_batches": 2, "distributed_executor_backend": "ray"}
    with compile_engine.load(llama_folder, **options, **SMALL) as engine:
        assert_long_adapters_in_both_splits(engine, tmp_path)
        assert_on_loopback()
        ranks = [each for each in psutil.Process().children(recursive=True) if "_Actor" in "".join(each.cmdline())]
        pieces = engine.stream(prompts(5)[0], adapter="x8", max_tokens=2000, ignore_eos=True)
        next(pieces)
        ranks[0].kill()
        with pytest.raises(CompileEngineError, match=r"Rank \d died"):
            list(pieces)
        assert len(ranks) == 2 and not psutil.wait_procs(ranks, 20)[1]


def test_a_batch_over_tensor_parallel_replicas(llama, llama_folder, tmp_path):
    batch, body = prompts(*range(3, 15)), {"max_tokens": 1, "echo": True, "logprobs": 0}
    rows = [{"custom_id": i, "url": "/v1/completions", "body": body | {"prompt": each}} for i, each in enumerate(batch)]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--data-parallel-size=2", "--tensor-parallel-size=2", "--no-compile", "--kv-cache-tokens=1024"]
    assert main(["batch", llama_folder, str(tmp_path / "in"), str(tmp_path / "out"), *flags]) == 0
    for line, expected in zip(
        (tmp_path / "out").read_text().splitlines(), llama.generate(batch, **SCORED), strict=True
    ):
        values = json.loads(line)["response"]["body"]["choices"][0]["logprobs"]["token_logprobs"]
        assert values[1:-1] == pytest.approx(expected.prompt_logprobs[1:], abs=1e-3)


def test_joining_a_cluster_and_leaving_it_running(llama_folder):
    from compile_engine.executor.ray_cluster import on_loopback

    script = (
        "import ray; from compile_engine.executor.ray_cluster import joined\n"
        "with joined(None): print('at', ray.get_runtime_context().gcs_address, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as cluster, on_loopback():
        address = next(line for line in cluster.stdout if line.startswith("at ")).split()[1]
        with pytest.raises(CompileEngineError, match="is not a folder"):
            compile_engine.load("./absent", data_parallel_size=2, ray_address=address)
        with compile_engine.load(tiny("llama"), data_parallel_size=2, ray_address=address, **SMALL) as engine:
            assert_matches(pretrained(llama_folder), *engine.generate(prompts(4, 9), max_tokens=3, **SCORED))
        cluster.communicate("\n")
    assert cluster.returncode == 0


def test_replicas_give_their_warnings_and_errors_and_count_a_query_once(llama_folder, tmp_path):
    folder, adapter = shutil.copytree(llama_folder, tmp_path / "model"), save_adapter(tiny("llama"), tmp_path / "a")
    edit_config(folder, "generation_config.json", num_beams=2)
    edit_config(adapter, "generation_config.json", top_h=0.5)
    words = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"w0": 0, "w1": 1}, "w0")))
    with pytest.warns(UserWarning, match="num_beams"):
        engine = compile_engine.load(folder, tokenizer=words, pooling="mean", data_parallel_size=2, **SMALL)
    with engine, engine.serve(port=0, block=False) as server:
        with pytest.warns(UserWarning, match=f"{adapter}/generation_config.json sets 'top_h'"):
            engine.add_adapter("a", adapter)
        reply = fetch(server, "/v1/rerank", {"query": "w1", "documents": ["w1"] * 4})[1]
        assert reply["usage"]["total_tokens"] == 5
        with pytest.raises(CompileEngineError, match="division by zero"):
            on_each(engine, lambda _: 1 / 0)


def test_replicas_steer_and_share_the_capture_limit(llama_folder):
    layer, inputs, size = "model.layers.0", prompts(5, 5, 5, 5), pretrained(llama_folder).config.hidden_size
    options = {"compile": False, "hook_points": [layer], "max_capture_bytes": 4 * 5 * size * 4}
    vectors, asked = torch.randn(4, size), {"capture": [layer], "max_tokens": 1}
    with compile_engine.load(llama_folder, data_parallel_size=2, **options) as engine:
        plain, steered = (engine.generate(inputs, steer=steer, **asked) for steer in (None, {layer: vectors}))
        for before, after, vector in zip(plain, steered, vectors, strict=True):
            torch.testing.assert_close(after.activations[layer], before.activations[layer] + vector)
        with pytest.raises(RequestError, match="max_capture_bytes"):
            engine.generate(inputs * 2, **asked)
        with pytest.raises(RequestError, match="logits_processors is not supported with replicas"):
            engine.generate(inputs, logits_processors=[lambda _, scores: scores])
