"""`score`, `logits_processors`, `tokenizer`, `reset_prefix_cache`, `check`, `compare` and Chrome traces."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from urllib.request import Request, urlopen

import pytest
import torch
from transformers import AutoTokenizer, LlamaTokenizer, LogitsProcessorList, NoRepeatNGramLogitsProcessor

import compile_engine
from compile_engine import RequestError, passes
from compile_engine.text.tokenizer import Tokenizer
from tests.models import SMOL, prompts, tiny
from tests.peft_adapters import trained
from tests.reference import TOLERANCE, logprobs_of
from tests.zoo.shrinking import VOCAB, tiny_of


@pytest.mark.parametrize("model_type", ["llama", pytest.param("qwen3_5_text", marks=pytest.mark.slow)])
def test_score_computes_the_context_once(model_type):
    (context, *continuations), adapted = prompts(100, 1, 7, 20, vocab=VOCAB), trained(tiny_of(model_type))
    with compile_engine.load(
        tiny_of(model_type), compile=False, adapters={"it": adapted}, max_num_batched_tokens=40
    ) as engine:
        for name, reference in ((None, tiny_of(model_type)), ("it", adapted)):
            with engine.profile() as profile:
                scores = engine.score(context, continuations, name)
            assert sum(step.prefill_tokens + step.decode_tokens for step in profile.steps) == 128 + 2 * 4
            for score, own in zip(scores, continuations, strict=True):
                expected = logprobs_of(reference, context + own)[99:-1].gather(1, torch.tensor(own)[:, None])[:, 0]
                assert score.logprobs == pytest.approx(expected.tolist(), abs=TOLERANCE) and score.token_ids == own
                assert score.logprob == pytest.approx(sum(score.logprobs))


def test_score_and_the_tokenizer_on_text(smol):
    paris, rome = smol.score("The capital of France is", [" Paris", " Rome"])
    (split,) = smol.score("The capital of France is Par", "is")
    assert paris.logprob > rome.logprob + 3 and [smol.tokenizer.decode(x.token_ids) for x in (paris, split)] == [
        " Paris",
        "is",
    ]
    assert type(smol.tokenizer) is type(AutoTokenizer.from_pretrained(SMOL))
    for context, continuation, message in (("", "a", "context is empty"), ("a", "", "Continuation 0 is empty")):
        with pytest.raises(RequestError, match=message):
            smol.score(context, [continuation])


def test_a_continuation_gets_no_space_from_sentencepiece():
    pieces = ["<unk>", "<s>", "</s>", "<0x0A>", "▁", "a", "i", "s", "▁a", "is", "▁is"]
    vocab = {piece: number for number, piece in enumerate(pieces)}
    inner = LlamaTokenizer(vocab=vocab, merges=[("▁", "a"), ("i", "s"), ("▁", "is")])
    assert inner.tokenize("is") == ["▁is"]
    assert [Tokenizer(inner).encode_continuation(text) for text in ("is", " is")] == [[vocab["is"]], [vocab["▁is"]]]


@pytest.mark.parametrize("options", [{"speculative": "ngram"}, {"async_scheduling": True}])
def test_logits_processors_are_those_of_transformers(options):
    (prompt,), lengths = prompts(4), []

    def favor_the_first(input_ids, scores):
        lengths.append(input_ids.shape[1])
        return scores.index_add(1, input_ids[0, :3], torch.full((1, 3), 4.0))

    processors = LogitsProcessorList([favor_the_first, NoRepeatNGramLogitsProcessor(3)])
    settings = {"max_new_tokens": 20, "eos_token_id": None, "repetition_penalty": 1.2, "logits_processor": processors}
    expected = tiny("llama").generate(torch.tensor([prompt * 2]), **settings)[0, 8:].tolist()
    lengths.clear()
    with compile_engine.load(tiny("llama"), compile=False, **options) as engine, ThreadPoolExecutor() as pool:
        greedy = {"max_tokens": 20, "temperature": 0, "ignore_eos": True, "repetition_penalty": 1.2}
        own = pool.submit(engine.generate, prompt * 2, logits_processors=processors, **greedy)
        for broken, message in ((lambda *_: 1 / 0, "ZeroDivisionError"), (lambda *_: None, r"shape \[1, 211\]")):
            with pytest.raises(RequestError, match=rf"logits_processors\[0\] failed: .*{message}"):
                engine.generate(prompt, logits_processors=[broken])
        assert own.result()[0].token_ids == expected and lengths == [*range(8, 28)]


def test_resetting_the_prefix_cache(llama):
    def hits():
        return llama.generate(prompts(40, seed=77), max_tokens=1)[0].num_cached_tokens

    llama.reset_prefix_cache()  # of what other tests have left
    assert [hits(), hits(), llama.reset_prefix_cache(), hits(), hits()] == [0, 32, None, 0, 32]
    with llama.serve(port=0, block=False) as server:
        assert urlopen(Request(f"{server.url}/reset_prefix_cache", method="POST")).status == 200
    assert hits() == 0


def halved(path, factor=0.5):
    return lambda graph: passes.append(graph, passes.find_outputs(graph, path), lambda x: x * torch.tensor([factor]))


def test_check_takes_models_in_memory(capsys):
    model, options = tiny("llama", num_hidden_layers=2), {"compile": False, "tokens": 20, "hook_points": ["*.1"]}
    assert compile_engine.check(model, adapters={"it": trained(tiny("llama", num_hidden_layers=2))}, **options)
    assert not compile_engine.check(model, extra_passes=[halved("*.1.mlp")], **options)
    printed = capsys.readouterr().out
    assert "from PEFT" in printed and "first diverge at the pass <lambda>, in layer 1" in printed


def test_comparing_two_engines(llama, llama_folder):
    with (
        compile_engine.load(llama_folder, compile=False, extra_passes=[halved("*.[12].mlp")]) as changed,
        compile_engine.load(llama_folder, compile=False, extra_passes=[halved("*.[12].mlp", 0.6)]) as other,
    ):
        same, comparison = llama.compare(llama, prompts(9)), llama.compare(changed, prompts(9, 30), max_tokens=3)
        assert list(changed.compare(other, prompts(3)).graphs) == ["layers 1 to 2"], "by a constant alone"
    assert (same.graphs, same.max_logprob_difference) == ({}, 0)
    assert list(comparison.graphs) == ["layers 1 to 2"] and {
        line[0] for line in comparison.graphs["layers 1 to 2"]
    } == {"+"}
    assert comparison.max_logprob_difference > 0.1 and [len(own) for own, _ in comparison.logprobs] == [11, 32]
    assert min(comparison.ops["packed_linear"]) > 0 and "+ aten.mul" in repr(comparison)
    assert comparison._repr_html_().count("<table>") == 3


def test_a_chrome_trace_nests_and_adds_up(llama, tmp_path):
    with llama.profile() as profile:
        llama.generate(prompts(9, 3), max_tokens=4, ignore_eos=True)
    profile.export_chrome_trace(tmp_path / "trace.json")
    slices = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert [event["name"] for event in slices if "running" in event["args"]] == ["prefill", *["decode"] * 3]
    for track in (1, 2):
        leaves = [event for event in slices if event["tid"] == track and "running" not in event["args"]]
        assert all(0 <= a["dur"] <= b["ts"] - a["ts"] for a, b in pairwise(leaves))
    linear = sum(event["dur"] for event in slices if event["name"] == "packed_linear")
    assert linear == pytest.approx(profile.ops["packed_linear"] * 1e6, abs=4)
