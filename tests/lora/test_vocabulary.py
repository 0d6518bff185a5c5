"""Adapters that were trained on resized embeddings, against PEFT on a model that was resized too."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import compile_engine
from compile_engine import AdapterError, RequestError
from tests.executor.threads import load_on_threads
from tests.models import SMOL, VOCAB, prompts, tiny
from tests.passes.shallow import shallow
from tests.peft_adapters import save_adapter, trained, with_peft
from tests.reference import SCORED, assert_matches
from tests.zoo.shrinking import tiny_of

NEW = [VOCAB, VOCAB + 1, VOCAB + 2]
ON_BOTH = {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}


def resized(model, size):
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(size)
        model.resize_token_embeddings(size, mean_resizing=False)
        for parameter in {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}:
            parameter[VOCAB:].normal_(0, 0.3)
    return model


def assert_keeps_apart(engine, references, base):
    """In one batch, with prompts that have each vocabulary's last token."""
    names = [*references, None, *references]
    sizes = [references[name].config.vocab_size if name else VOCAB for name in names]
    batch = [[token % size for token in prompts(20)[0]] + [size - 1, 3] for size in sizes]
    options = SCORED | {"logprobs": 20, "temperature": 2, "seed": 0}
    for name, size, done in zip(names, sizes, engine.generate(batch, names, max_tokens=5, **options), strict=True):
        assert_matches(references[name] if name else base, done)
        assert max(token for top in done.top_logprobs for token in top) < size
        (forced,) = engine.generate([5], name, max_tokens=2, logit_bias={size - 1: 100})
        assert forced.token_ids == [size - 1] * 2
        with pytest.raises(RequestError, match="out of the range"):
            engine.generate([size], name)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (lambda: tiny("llama", num_hidden_layers=1), {"max_num_batched_tokens": 16}),
        (lambda: tiny("llama", tie_word_embeddings=True, num_hidden_layers=1), {"speculative": "ngram"}),
        (lambda: shallow("gemma2", 1, vocab_size=VOCAB, final_logit_softcapping=0.5), {}),
        (lambda: shallow("phi", 1, vocab_size=VOCAB), {}),  # its LM head has a bias
        pytest.param(lambda: tiny_of("phi", vocab_size=VOCAB), {"compile": True}, marks=pytest.mark.slow),
    ],
)
def test_added_and_dropped_tokens(build, options, tmp_path):
    kinds = {
        "untrained": (VOCAB + 3, {}),
        "copies": (VOCAB + 9, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        "lora": (VOCAB + 1, ON_BOTH | {"use_dora": True}),
        "tokens": (VOCAB + 3, {"trainable_token_indices": [7, *NEW]}),
        "fewer": (VOCAB - 5, ON_BOTH),
    }
    references = {}
    with compile_engine.load(build(), **{"compile": False, **options}) as engine:
        for name, (size, settings) in kinds.items():
            folder = save_adapter(resized(build(), size), tmp_path / name, save_embedding_layers=True, **settings)
            engine.add_adapter(name, folder)
            references[name] = with_peft(resized(build(), size), folder)
        references["in memory"] = trained(resized(build(), VOCAB + 2))
        engine.add_adapter("in memory", references["in memory"])
        assert_keeps_apart(engine, references, build())
        with pytest.raises(RequestError, match="vocabulary of its own"):
            engine.generate([5], {"fewer": 0.5})


def test_ranks_refuse_them():
    with (
        load_on_threads(tiny("llama", num_hidden_layers=1), 2) as engine,
        pytest.raises(AdapterError, match="tensor parallelism"),
    ):
        engine.add_adapter("it", trained(resized(tiny("llama", num_hidden_layers=1), VOCAB + 2)))


def test_the_rows_of_new_tokens_alone(tmp_path):
    def saved(name, tied, **settings):
        model = resized(tiny("llama", tie_word_embeddings=tied), VOCAB + 3)
        return save_adapter(model, tmp_path / name, save_embedding_layers=False, **settings)

    base = tiny("llama", tie_word_embeddings=True)
    with compile_engine.load(base, compile=False) as engine:
        engine.add_adapter("it", folder := saved("whole", True, trainable_token_indices=NEW))
        reference = with_peft(resized(tiny("llama", tie_word_embeddings=True), VOCAB + 3), folder)
        assert_keeps_apart(engine, {"it": reference}, base)
        for folder in (saved("gap", True, trainable_token_indices=NEW[1:]), saved("lora", True, **ON_BOTH)):
            with pytest.raises(AdapterError, match="save_embedding_layers=True"):
                engine.add_adapter("it", folder)
        with pytest.raises(AdapterError, match="at most double"):
            engine.add_adapter("it", trained(resized(tiny("llama", tie_word_embeddings=True), 3 * VOCAB)))


def test_a_reward_model_that_adds_a_padding_token(tmp_path):
    tiny("llama", tie_word_embeddings=True).save_pretrained(tmp_path)
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=1)
    model.resize_token_embeddings(VOCAB + 2, mean_resizing=False)
    model.config.pad_token_id = VOCAB + 1
    reference, text = trained(model, task_type="SEQ_CLS"), [5, VOCAB, 9, VOCAB + 1]
    with compile_engine.load(tmp_path, compile=False, adapters={"it": reference}) as engine, torch.no_grad():
        expected = reference(torch.tensor([text])).logits[0].tolist()
        assert engine.classify([text], adapter="it")[0].logits == pytest.approx(expected, abs=1e-4)


def test_added_tokens_in_text_and_under_a_grammar(smol, tmp_path):
    tokenizer, model = AutoTokenizer.from_pretrained(SMOL), AutoModelForCausalLM.from_pretrained(SMOL)
    tokenizer.add_tokens(["<sql>"])
    tokenizer.add_special_tokens({"eos_token": "<done>"})
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tokenizer.save_pretrained(save_adapter(model, tmp_path, spread=0.001, target_modules=["q_proj"]))
    added, end = tokenizer.convert_tokens_to_ids(["<sql>", "<done>"])
    smol.add_adapter("it", tmp_path)
    try:
        (said,) = smol.generate("a<sql>", "it", max_tokens=2, logit_bias={added: 100})
        assert (said.prompt_token_ids[-1], said.text) == (added, "<sql><sql>")
        assert smol.generate("a", "it", logit_bias={end: 100})[0].finish_reason == "stop"
        schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": ["yes", "no"]}}}
        for done in smol.generate(["a", "a"], ["it", None], response_format=schema, max_tokens=9):
            assert json.loads(done.text) in ("yes", "no")
    finally:
        smol.remove_adapter("it")
