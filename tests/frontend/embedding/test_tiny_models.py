"""Each kind of encoder, each module of sentence-transformers, and decoders that embed."""

import json

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import compile_engine
from compile_engine import RequestError, UnsupportedModelError
from tests.frontend.embedding.texts import TEXTS, assert_close
from tests.inside import ops_by_layer
from tests.models import SMOL, prompts, tiny
from tests.peft_adapters import trained
from tests.reference import SCORED, assert_matches, pretrained

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}


def save_encoder(model_type, folder, kind=AutoModel, **settings):
    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", model_max_length=90)
    ids = {"vocab_size": len(tokenizer), "pad_token_id": 0, "max_position_embeddings": 100}
    ids |= dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 101)
    torch.manual_seed(0)
    model = kind.from_config(AutoConfig.for_model(model_type, **SIZES | ids | settings))
    with torch.no_grad():
        for each in model.parameters():
            each.normal_(std=0.15) if each.dim() > 1 else each.add_(torch.randn_like(each) * 0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("model_type", "settings", "packed"),
    [
        ("xlm-roberta", {}, True),
        ("modernbert", {"local_attention": 16, "num_hidden_layers": 2}, True),
        ("distilbert", {}, True),
        ("mpnet", {}, False),
    ],
)
def test_encoders_and_their_classifiers(model_type, settings, packed, tmp_path):
    folder = save_encoder(model_type, tmp_path / "a", **settings | {"num_hidden_layers": 2})
    with compile_engine.load(folder, compile=False, max_num_batched_tokens=64) as engine:
        assert_close(engine.embed(TEXTS), SentenceTransformer(folder).encode(TEXTS))
        assert {"prefill_attention" in ops for ops in ops_by_layer(engine)} == {packed}
    settings |= {"num_labels": 1, "type_vocab_size": 2}
    folder = save_encoder(model_type, tmp_path / "b", AutoModelForSequenceClassification, **settings)
    with compile_engine.load(folder, compile=False) as engine:
        assert_close(engine.rerank("Why?", TEXTS), CrossEncoder(folder).predict([("Why?", each) for each in TEXTS]))


def test_a_padded_batch_is_not_split_into_micro_batches(tmp_path):
    folder, texts = save_encoder("mpnet", tmp_path, num_hidden_layers=2), [f"{i} " + "word " * 80 for i in range(16)]
    with compile_engine.load(folder, compile=False, micro_batches=2) as engine:
        assert_close(engine.embed(texts), SentenceTransformer(folder).encode(texts))


def test_a_padding_token_that_would_shift_the_positions_is_refused(tmp_path):
    engine = compile_engine.load(save_encoder("roberta", tmp_path), compile=False)
    with engine, pytest.raises(RequestError, match="padding token"):
        engine.embed("a [PAD] b")


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_module_and_prompt(tmp_path, include_prompt):
    modes = ["max", "cls", "weightedmean", "lasttoken", "mean_sqrt_len_tokens", "mean"]
    parts = [
        modules.Transformer(save_encoder("bert", tmp_path / "bert"), max_seq_length=40),
        modules.Pooling(32, modes, include_prompt=include_prompt),
        modules.Dense(32 * len(modes), 24),
        modules.Dense(24, 16, bias=False, activation_function=torch.nn.Identity(), use_residual=True),
        modules.Normalize(),
    ]
    reference = SentenceTransformer(
        modules=parts, prompts={"query": "ask: ", "fact": "it is so: "}, default_prompt_name="fact", truncate_dim=9
    )
    reference.save(str(tmp_path / "model"), create_model_card=False)
    with compile_engine.load(tmp_path / "model", compile=False) as engine:
        for name in (None, "query"):
            assert_close(engine.embed(TEXTS, prompt_name=name), reference.encode(TEXTS, prompt_name=name))
        vectors = reference.encode_query("Why?"), reference.encode_document(TEXTS)
        assert_close(engine.rerank("Why?", TEXTS), reference.similarity(*vectors)[0])
        with pytest.raises(RequestError, match="not to token ids"):
            engine.embed([5, 6], prompt_name="query")
    listing = tmp_path / "model/modules.json"
    listing.write_text(
        json.dumps([*json.loads(listing.read_text()), {"path": "", "type": "mine.Whitening"}]), "utf-8-sig"
    )
    with pytest.raises(UnsupportedModelError, match="Whitening"):
        compile_engine.load(tmp_path / "model", compile=False)


def test_older_files_and_arguments_for_transformers(tmp_path):
    SentenceTransformer(save_encoder("bert", tmp_path / "bert")).save(str(tmp_path), create_model_card=False)
    (tmp_path / "sentence_bert_config.json").unlink()
    settings = {"max_seq_length": 50, "tokenizer_args": {"model_max_length": 12}}
    (tmp_path / "sentence_distilbert_config.json").write_text(json.dumps(settings))
    with compile_engine.load(tmp_path, compile=False) as engine:
        assert_close(engine.embed(TEXTS), SentenceTransformer(str(tmp_path)).encode(TEXTS))


@pytest.mark.parametrize(
    ("kinds", "files", "cause"),
    [
        (["Own", "Pooling"], {}, "module Own"),
        (["Transformer", "Dense"], {}, "one Pooling"),
        (["Transformer", "../x.Pooling"], {}, "outside its folder"),
        (["Transformer", "Pooling"], {"sentence_bert_config.json": '{"config_kwargs": {"is_causal": 0}}'}, "is_causal"),
        (["Transformer", "Pooling", "Dense"], {"Dense/pytorch_model.bin": "PK\3\4"}, "cannot be read"),
    ],
)
def test_files_that_cannot_be_followed(llama, tmp_path, kinds, files, cause):
    trained(tiny("llama")).save_pretrained(tmp_path)
    (tmp_path / "Dense").mkdir()
    for name, text in {"modules.json": json.dumps([{"path": each, "type": each} for each in kinds]), **files}.items():
        (tmp_path / name).write_text(text)
    llama.add_adapter("it", tmp_path)
    with pytest.raises(RequestError, match=cause):
        llama.embed([5], "it")
    llama.remove_adapter("it")


def test_a_decoder_embeds_its_last_token(smol):
    with pytest.raises(RequestError, match="plain language model"):
        smol.rerank("a", ["b"])
    tokenizer, texts = AutoTokenizer.from_pretrained(SMOL), [TEXTS[0], TEXTS[3], TEXTS[3] + "Again."]
    with torch.no_grad():
        expected = [pretrained(SMOL).model(**tokenizer(each, return_tensors="pt"))[0][0, -1] for each in texts]
    torch.testing.assert_close(smol.embed(texts), torch.stack(expected), atol=1e-3, rtol=0)


def test_a_decoder_generates_and_embeds_at_once_with_adapters(tmp_path):
    """With mean pooling, over chunks and preemptions."""
    tiny("llama").save_pretrained(tmp_path)
    (tmp_path / "pool").mkdir()
    (tmp_path / "pool/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    (tmp_path / "modules.json").write_text(json.dumps([{"type": "Transformer"}, {"path": "pool", "type": "Pooling"}]))
    adapted, batch = trained(tiny("llama"), modules_to_save=["model.norm"]), prompts(50, 50, 1, 70)
    with torch.no_grad():
        bodies = [tiny("llama").model, adapted.get_base_model().model] * 2
        expected = torch.stack(
            [body(torch.tensor([each]))[0][0].mean(0) for body, each in zip(bodies, batch, strict=True)]
        )
    with compile_engine.load(
        tmp_path, max_num_batched_tokens=8, kv_cache_tokens=96, adapters={"it": adapted}
    ) as engine:
        stream = engine.stream([5], max_tokens=90, **SCORED)
        next(stream)
        for _ in range(2):  # the second time, the prefixes are cached
            assert_close(engine.embed(batch, [None, "it"] * 2), expected)
        assert_matches(tiny("llama"), *engine.generate(batch[0], max_tokens=2, **SCORED))


def test_an_adapters_own_files(llama, tmp_path):
    adapted = trained(tiny("llama"))
    adapted.save_pretrained(tmp_path)
    (tmp_path / "modules.json").write_text(
        json.dumps([{"path": each, "type": each or "Transformer"} for each in ("", "Pooling", "Normalize")])
    )
    llama.add_adapter("it", tmp_path)
    with torch.no_grad():
        mean = adapted.get_base_model().model(torch.tensor(prompts(9)))[0].mean(1)
    assert_close(llama.embed(prompts(9), "it"), mean / mean.norm())
    with pytest.raises(RequestError, match="in a separate call"):
        llama.embed(prompts(9, 9), ["it", None])
    llama.remove_adapter("it")


@pytest.mark.parametrize("model_type", ["mistral", "gpt2"])
def test_a_decoder_without_its_lm_head(model_type):
    body = tiny(model_type, num_hidden_layers=1).base_model
    with compile_engine.load(body, compile=False) as engine, torch.no_grad():
        assert_close(engine.embed(prompts(60)), body(torch.tensor(prompts(60)))[0][:, -1])
        with pytest.raises(RequestError, match="no language-model head"):
            engine.generate([1])


def test_fixed_shapes(tmp_path):
    folder = save_encoder("bert", tmp_path)
    with compile_engine.load(folder, backend="eager", warmup_shapes=[16, 128]) as engine:
        compiles = engine.stats().compiles
        assert_close(engine.embed(TEXTS), SentenceTransformer(folder).encode(TEXTS))
        assert_close(engine.embed("x"), SentenceTransformer(folder).encode(["x"]))
        assert engine.stats().compiles == compiles
