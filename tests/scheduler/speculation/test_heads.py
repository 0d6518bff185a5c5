"""Draft heads give their references' drafts, and a trained one is accepted. No published head can be downloaded."""

import copy
import json
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch

import compile_engine
from compile_engine.config import EngineConfig
from compile_engine.errors import CompileEngineError
from compile_engine.hf.draft_heads.mtp import MtpHead
from compile_engine.scheduler.speculation.draft import Match, NgramProposer
from compile_engine.scheduler.speculation.head_caches import HeadCaches
from compile_engine.startup.precompile import fill_cache
from tests.executor.threads import load_on_threads
from tests.inside import load_as_for_a_gpu
from tests.models import prompts, tiny
from tests.passes.shallow import shallow
from tests.peft_adapters import save_adapter, with_peft
from tests.reference import assert_matches
from tests.replaying import Replaying
from tests.scheduler.speculation import heads
from tests.scheduler.speculation.drafting import drafting_freely, with_an_exact_head

(PROMPT,) = prompts(21, vocab=100)
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 1, "max_tokens": 30}
OPTIONS = {"compile": False, "kv_cache_tokens": 512, "num_speculative_tokens": 3, "max_num_batched_tokens": 16}


@contextmanager
def noting_drafts():
    """Yields, for each sequence so far, the head's drafts with their log-probabilities."""
    noted = defaultdict(list)
    guesses = HeadCaches.guesses

    def noting(caches, draft, result):
        drafts = guesses(caches, draft, result)
        noted[tuple(draft.sequence.token_ids)] += drafts
        return drafts

    without_ngrams = mock.patch.object(NgramProposer, "propose", lambda *_: Match(0, ()))
    with mock.patch.object(HeadCaches, "guesses", noting), without_ngrams:
        yield noted


def greedy_sequence(model):
    token_ids = list(PROMPT)
    with torch.no_grad():
        for _ in range(GREEDY["max_tokens"]):
            token_ids.append(int(model(torch.tensor([token_ids]), use_cache=False).logits[0, -1].argmax()))
    return token_ids


def assert_drafts_like(head, model, engine, **options):
    with noting_drafts() as noted:
        (completion,) = engine.generate(PROMPT, **GREEDY, **options)
    assert_matches(model, completion)
    assert max(map(len, noted.values())) == OPTIONS["num_speculative_tokens"]
    for known_ids, drafts in noted.items():
        expected = heads.drafts_of(head, model, known_ids, len(drafts), start=completion.num_cached_tokens)
        assert [token_id for token_id, _ in drafts] == [token_id for token_id, _ in expected]
        assert [logprob for _, logprob in drafts] == pytest.approx([logprob for _, logprob in expected], abs=1e-3)
    return completion


def assert_is_accepted(engine):
    stats = engine.stats()
    assert stats.accepted_draft_tokens > 0.7 * stats.draft_tokens > 10


@pytest.mark.parametrize(
    ("model_type", "layout", "speculative", "load"),
    [
        ("glm4_moe", "last layer", "mtp", compile_engine.load),
        ("qwen3_5_text", "mtp", "auto", compile_engine.load),
        pytest.param("qwen3_5", "mtp", "mtp", compile_engine.load, marks=pytest.mark.slow),
        pytest.param("deepseek_v3", "last layer", "mtp", compile_engine.load, marks=pytest.mark.slow),
        pytest.param("qwen3_next", "mtp", "mtp", partial(load_on_threads, ranks=2), marks=pytest.mark.slow),
        pytest.param(
            "glm4_moe", "last layer", "mtp", partial(load_as_for_a_gpu, capture=Replaying), marks=pytest.mark.slow
        ),
    ],
)
def test_an_mtp_head(model_type, layout, speculative, load, tmp_path):
    torch.manual_seed(0)
    model = shallow(model_type, 2)
    model.save_pretrained(tmp_path)
    head = heads.train(heads.Mtp(model), model, greedy_sequence(model))
    head.save(tmp_path, layout)
    with with_an_exact_head(load, tmp_path, speculative=speculative, **OPTIONS) as engine:
        assert_drafts_like(head, model, engine)
        assert_is_accepted(engine)
        assert assert_drafts_like(head, model, engine).num_cached_tokens == 16


@pytest.mark.parametrize(
    ("layout", "num_layers", "served_layers", "switches", "options"),
    [
        ("speculators", 3, [1, 2, 1], ["fc_norm", "norm_output"], {"hook_points": ["model.layers.1"]}),
        pytest.param("speculators", 3, [1, 2, 1], [], {}, marks=pytest.mark.slow),
        pytest.param("original", 8, [2, 4, 5], ["norm_before_fc"], {}, marks=pytest.mark.slow),
        pytest.param("original", 8, [2, 4, 5], [], {"compile": True}, marks=pytest.mark.slow),
    ],
)
def test_an_eagle_3_head(layout, num_layers, served_layers, switches, options, tmp_path):
    torch.manual_seed(0)
    model = tiny("llama", num_hidden_layers=num_layers)
    sequence = greedy_sequence(model)
    token_ids = torch.tensor(sorted({*sequence, *range(0, 211, 7)}))
    head = heads.Eagle3(
        model, served_layers, token_ids, norm_before_residual=layout == "speculators", switches=switches
    )
    heads.train(head, model, sequence).save(tmp_path / "head", layout)
    with with_an_exact_head(compile_engine.load, model, speculative=tmp_path / "head", **OPTIONS | options) as engine:
        completion = assert_drafts_like(head, model, engine, capture=options.get("hook_points"))
        assert_is_accepted(engine)
        for path in options.get("hook_points", ()):
            with torch.no_grad():
                expected = model(torch.tensor([sequence[:-1]]), output_hidden_states=True).hidden_states[2][0]
            torch.testing.assert_close(completion.activations[path], expected, atol=1e-4, rtol=1e-4)
        # The batch is too large for drafts until most of its requests have ended.
        batch = engine.generate(prompts(*range(3, 17)), seed=0, logprobs=1, max_tokens=60, stop_token_ids=range(3, 14))
        assert_matches(model, *batch)


def test_by_default_a_checkpoints_head_drafts_and_shows_nowhere_else(tmp_path, caplog):
    torch.manual_seed(0)
    model = shallow("qwen3_5_text", 2)
    model.save_pretrained(tmp_path)
    heads.train(heads.Mtp(model), model, greedy_sequence(model)).save(tmp_path, "mtp")
    with drafting_freely(compile_engine.load(tmp_path, **OPTIONS | {"num_speculative_tokens": None})) as engine:
        with noting_drafts():
            assert_matches(model, *engine.generate(PROMPT, **GREEDY))
        assert_is_accepted(engine)
        with pytest.raises(CompileEngineError, match=r"no hook point\. Name it in load"):
            engine.generate(PROMPT, capture="model")

        adapter = save_adapter(copy.deepcopy(model), tmp_path / "adapter")
        save_adapter(tiny("gpt2"), adapter / "drafter")
        engine.add_adapter("tuned", adapter)
        assert "The adapter is served without it" in caplog.text
        assert_matches(with_peft(model, adapter), *engine.generate(PROMPT, **GREEDY, adapter="tuned"))


def test_a_head_that_cannot_start_stops_only_those_who_named_it(tmp_path, caplog):
    model = shallow("glm4_moe", 2)
    model.save_pretrained(tmp_path)
    heads.Mtp(model).save(tmp_path, "last layer")
    with mock.patch.object(MtpHead, "next_state", side_effect=KeyError("no trace")):
        with compile_engine.load(tmp_path, **OPTIONS) as engine:
            assert_matches(model, *engine.generate(PROMPT, **GREEDY))
        assert not fill_cache(str(tmp_path), EngineConfig.parse(OPTIONS))
        assert caplog.text.count("Only n-grams draft") == 2
        with pytest.raises(CompileEngineError, match="no trace"):
            compile_engine.load(tmp_path, speculative="mtp", **OPTIONS)


def test_a_head_with_sparse_attention_is_refused_by_name(tmp_path):
    model = shallow("deepseek_v32", 3)
    model.save_pretrained(tmp_path)
    heads.Mtp(model).save(tmp_path, "last layer")
    with pytest.raises(CompileEngineError, match="its MTP head has sparse attention"):
        compile_engine.load(tmp_path, speculative="mtp", **OPTIONS)


def test_without_a_head_mtp_is_refused_and_auto_takes_ngrams(llama_folder):
    with pytest.raises(CompileEngineError, match="its checkpoint has no MTP tensors"):
        compile_engine.load(llama_folder, speculative="mtp", **OPTIONS)
    with pytest.raises(CompileEngineError, match="a model in memory has no MTP head"):
        compile_engine.load(tiny("llama"), speculative="mtp", **OPTIONS)
    with compile_engine.load(llama_folder, speculative="auto", **OPTIONS) as engine:
        engine.generate([5, 6, 7] * 9, logit_bias={5: 100, 6: 99, 7: 98}, seed=0, max_tokens=40)
        assert engine.stats().draft_tokens


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"speculators_model_type": "mlp"}, "drafter of the kind mlp"),
        ({"architectures": ["LlamaForCausalLMEagle3"], "parallel_drafting": True}, "parallel_drafting is not"),
        ({"architectures": ["LlamaForCausalLMEagle3"]}, r"reads the layers \[2, 1, 0\], which"),
    ],
    ids=str,
)
def test_other_heads_are_refused_by_name(config, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CompileEngineError, match=message):
        compile_engine.load(tiny("llama"), speculative=tmp_path, **OPTIONS)
