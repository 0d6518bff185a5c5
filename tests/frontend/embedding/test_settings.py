"""Each setting in sentence-transformers' files is followed or refused by name, and so is each way to save a model."""

import inspect
import json
import re
import shutil
import warnings

import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModelForSequenceClassification, PreTrainedTokenizerFast

import compile_engine
from compile_engine import CompileEngineError, RequestError, UnsupportedModelError
from compile_engine.hf import sentence_transformers as ours
from compile_engine.metadata.graph_inputs import Task
from tests.frontend.embedding.test_tiny_models import save_encoder
from tests.frontend.embedding.texts import assert_close
from tests.models import tiny
from tests.peft_adapters import edit_config

TEXTS = ["A first text", "  Spaces around ", "A <EOS> inside, and ΟΔΟΣ", "x"]
OWN, FIRST, POOLING = "config_sentence_transformers.json", "sentence_bert_config.json", "1_Pooling/config.json"
DENSE, NORMALIZE = "2_Dense/config.json", "3_Normalize/config.json"


def save_decoder(folder, model_type="qwen3", body=True, template=None):
    names = ["<pad>", "<EOS>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "Ġx"]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({name: i for i, name in enumerate(names)}, [("Ġ", "x")]))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<EOS>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    model = tiny(model_type, vocab_size=len(names), tie_word_embeddings=False, num_hidden_layers=1)
    (model.base_model if body else model).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    parts = [modules.Transformer(save_decoder(root / "body")), modules.Pooling(64), modules.Dense(64, 16)]
    SentenceTransformer(modules=[*parts, modules.Normalize()]).save(str(root / "model"), create_model_card=False)
    return root / "model"


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def edit(folder, files):
    for name, changes in files.items():
        if isinstance(name, int):  # a module's entry
            entries = json.loads((folder / "modules.json").read_text())
            entries[name] |= changes
            (folder / "modules.json").write_text(json.dumps(entries))
        else:
            edit_config(folder, name, **changes)


def test_every_setting_of_the_library_has_been_considered(saved, tmp_path):
    for kind in ("Transformer", "Pooling", "Dense", "Normalize", "Dropout"):
        module = getattr(modules, kind)
        theirs = {*module.config_keys, *module.config_key_renames, *inspect.signature(module).parameters}
        assert theirs - {"model_name_or_path"} <= ours._SETTINGS[kind] | ours._REFUSED
    for model in (SentenceTransformer, CrossEncoder):
        source = "".join(
            inspect.getsource(kind) for kind in model.__mro__ if "sentence_transformers" in kind.__module__
        )
        read = set(re.findall(r'\bmodel_config(?:\.get\(|\[)"(\w+)"', source))
        assert {"prompts"} < read <= ours._SETTINGS[OWN]
        read = set(re.findall(r'\bmodule_config(?:\.get\(|\[)"(\w+)"', source))
        assert {"path"} < read <= ours._SETTINGS["modules.json"]
    assert json.loads((saved / OWN).read_text()).keys() <= ours._SETTINGS[OWN]
    assert set(SentenceTransformer.SUPPORTED_SIMILARITY_FN_NAMES) == ours.SIMILARITIES.keys()
    assert set(modules.Pooling.POOLING_MODES) == ours.POOLINGS.keys()


@pytest.mark.parametrize(
    "files",
    [
        {FIRST: {"do_lower_case": True, "unpad_inputs": False}, OWN: {"similarity_fn_name": "euclidean"}},
        {DENSE: {"module_output_name": "other"}, OWN: {"similarity_fn_name": "manhattan"}},
        {NORMALIZE: {"module_output_name": "other"}, OWN: {"similarity_fn_name": "dot"}},
        {3: {"name": "2"}, OWN: {"a_note": 1}, DENSE: {"a_note": 1}},
        {FIRST: {"tokenizer_args": {"model_max_length": 5}, "processor_kwargs": {"model_max_length": 9}}},
        {  # "x" merges with the prompt's last token
            POOLING: {"include_prompt": False, "pooling_mode": ["mean", "cls", "lasttoken", "weightedmean"]},
            OWN: {"prompts": {"query": "ask: "}, "default_prompt_name": "query"},
            2: {"name": "3"},
        },
    ],
    ids=str,
)
def test_settings_that_are_followed(folder, files):
    edit(folder, files)
    reference = SentenceTransformer(str(folder))
    with compile_engine.load(folder, compile=False) as engine:
        assert_close(engine.embed(TEXTS), reference.encode(TEXTS))
        vectors = reference.encode_query("Why?"), reference.encode_document(TEXTS)
        assert_close(engine.rerank("Why?", TEXTS), reference.similarity(*vectors)[0])


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({FIRST: {"tomorrows": False}}, "tomorrows"),
        ({POOLING: {"tomorrows": 1}}, "tomorrows"),
        ({DENSE: {"tomorrows": 1}, OWN: {"__version__": {"sentence_transformers": "99.0.0"}}}, "tomorrows"),
        ({FIRST: {"tokenizer_name_or_path": "other"}}, "tokenizer_name_or_path"),
        ({FIRST: {"transformer_task": "sequence-classification"}}, "transformer_task"),
        ({FIRST: {"module_output_name": "scores"}}, "module_output_name"),
        ({FIRST: {"modality_config": {"text": {"method": "forward", "method_output_name": "x"}}}}, "modality_config"),
        ({OWN: {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ({NORMALIZE: {"module_input_name": "token_embeddings"}}, "module_input_name"),
        ({1: {"type": "mine.Pooling"}}, "mine.Pooling"),
        ({0: {"path": "0_Transformer"}}, "0_Transformer"),
    ],
    ids=str,
)
def test_settings_that_are_refused(folder, files, cause):
    edit(folder, files)
    with pytest.raises(UnsupportedModelError, match=cause):
        ours.read_pooler_config(str(folder), None, None, Task.EMBED, causal=True)


def test_no_file_counts_without_the_list_of_modules(folder):
    edit(
        folder,
        {
            OWN: {"truncate_dim": 3},
            FIRST: {"max_seq_length": 4},
            "config.json": {"architectures": ["Qwen3ForCausalLM"]},
        },
    )
    (folder / "modules.json").unlink()
    with (
        warnings.catch_warnings(record=True, action="always") as seen,
        compile_engine.load(folder, compile=False) as engine,
    ):
        assert_close(engine.embed(TEXTS), SentenceTransformer(str(folder)).encode(TEXTS))
    assert not [warning for warning in seen if "modules.json" in str(warning.message)]


@pytest.mark.parametrize(
    ("options", "cause"), [({}, "takes the mean"), ({"body": False, "template": "{{ messages }}"}, "chat template")]
)
def test_one_warning_where_the_default_differs(tmp_path, options, cause):
    folder = save_decoder(tmp_path, **options)
    with pytest.warns(UserWarning, match=cause) as seen, compile_engine.load(folder, compile=False) as engine:
        vectors = [engine.embed(TEXTS) for _ in range(2)]
    assert sum("modules.json" in str(warning.message) for warning in seen) == 1
    first = modules.Transformer(folder)
    first.modality_config.pop("message", None)
    assert_close(vectors[1], SentenceTransformer(modules=[first, modules.Pooling(64, "lasttoken")]).encode(TEXTS))


@pytest.mark.filterwarnings("error:.*modules.json")
@pytest.mark.parametrize(("pooling", "mode"), [("mean", "mean"), ("cls", "cls"), ("last", "lasttoken")])
def test_the_pooling_option(tmp_path, pooling, mode):
    folder = save_decoder(tmp_path, body=pooling != "mean")
    reference = SentenceTransformer(modules=[modules.Transformer(folder), modules.Pooling(64, mode)])
    with compile_engine.load(folder, compile=False, pooling=pooling) as engine:
        assert_close(engine.embed(TEXTS), reference.encode(TEXTS))


def test_the_pooling_option_is_refused_where_it_cannot_apply(folder, tmp_path):
    classifier = save_encoder("bert", tmp_path / "bert", AutoModelForSequenceClassification, num_labels=1)
    for model, cause in [(folder, "states the pooling"), (classifier, "cross-encoder")]:
        with pytest.raises(RequestError, match=f"pooling .*{cause}"):
            compile_engine.load(model, compile=False, pooling="mean")


def test_a_saved_cross_encoder(tmp_path):
    classifier = save_encoder("bert", tmp_path / "bert", AutoModelForSequenceClassification, num_labels=1)
    reference = CrossEncoder(classifier, activation_fn=torch.nn.Tanh(), prompts={"a": "ask: "}, default_prompt_name="a")
    reference.save(str(tmp_path / "model"), create_model_card=False)
    with compile_engine.load(tmp_path / "model", compile=False) as engine:
        assert_close(engine.rerank("Why?", TEXTS), reference.predict([("Why?", text) for text in TEXTS]))


@pytest.mark.parametrize("architecture", ["Qwen3ForCausalLM", "Qwen3ForSequenceClassification"])
def test_an_embedder_whose_config_names_a_head_that_it_lacks(folder, architecture):
    edit_config(folder, "config.json", architectures=[architecture])
    with compile_engine.load(folder, compile=False) as engine:
        assert_close(engine.embed(TEXTS), SentenceTransformer(str(folder)).encode(TEXTS))
        with pytest.raises(RequestError, match="no language-model head"):
            engine.generate([1])


def test_a_head_under_an_older_name_or_of_another_shape_is_not_absent(tmp_path):
    folder, file = save_decoder(tmp_path, "gpt_neox", body=False), tmp_path / "model.safetensors"
    tensors = {key.replace("lm_head", "embed_out"): tensor.clone() for key, tensor in load_file(file).items()}
    save_file(tensors, file)
    with compile_engine.load(folder, compile=False) as engine:
        engine.generate([1], max_tokens=1)
    save_file(tensors | {"embed_out.weight": torch.ones(3, 64)}, file)
    with pytest.raises(CompileEngineError, match="another shape"):
        compile_engine.load(folder, compile=False)
