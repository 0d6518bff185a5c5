"""What an uploaded tokenizer may cost is bounded, and one that a trainer saved passes."""

import json

import pytest
from tokenizers import Regex, decoders, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from compile_engine import AdapterError
from compile_engine.lora.files import upload_limits
from compile_engine.lora.files.upload_limits import check_upload
from compile_engine.text.tokenizer import Tokenizer
from tests.models import SMOL
from tests.text.speaking import byte_tokenizer


def test_the_models_tokenizer_passes_with_added_tokens(tmp_path):
    saved = AutoTokenizer.from_pretrained(SMOL)
    base = Tokenizer(AutoTokenizer.from_pretrained(SMOL))
    saved.add_tokens(["<sql>", "</sql>"], special_tokens=True)
    saved.add_eos_token = True
    saved.save_pretrained(tmp_path)
    assert check_upload(tmp_path, base, len(saved)) is None


@pytest.mark.parametrize(
    ("stage", "step", "kind"),
    [
        ("normalizer", normalizers.Replace("q", "q" * 999), "Replace"),
        ("normalizer", normalizers.Sequence([normalizers.ByteLevel()] * 40), "ByteLevel"),
        ("normalizer", normalizers.Prepend("q" * 999), "Prepend"),
        ("pre_tokenizer", pre_tokenizers.Split(Regex("(q+)+$"), "isolated"), "Split"),
        ("post_processor", processors.TemplateProcessing(single="$A $A $A"), "TemplateProcessing"),
        ("decoder", decoders.Sequence([decoders.Replace("q", "qq")] * 40), "Replace"),
    ],
)
def test_a_step_that_could_multiply_a_text_is_refused(stage, step, kind):
    base, uploaded = (Tokenizer(byte_tokenizer(None)) for _ in range(2))
    setattr(uploaded.backend, stage, step)
    with pytest.raises(AdapterError, match=f"The {stage} of the upload's tokenizer has a {kind} step"):
        upload_limits._check_pipeline(upload_limits._pipeline_of(uploaded), upload_limits._pipeline_of(base))


def _doubling(saved):
    saved["normalizer"] = {
        "type": "Sequence",
        "normalizers": [{"type": "Replace", "pattern": {"String": "a"}, "content": "a" * 999}] * 9,
    }


def _a_huge_id(saved):
    saved["model"]["vocab"]["ab"] = 4 * 10**9


def _a_huge_token(saved):
    saved["model"]["vocab"]["ab" * 10**5] = 300


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "cause"), [(_doubling, "takes too"), (_a_huge_id, "takes too"), (_a_huge_token, "200000 characters")]
)
def test_a_tokenizer_that_is_costly_to_read_is_refused(edit, cause, tmp_path):
    base = byte_tokenizer(None)
    base.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "tokenizer.json").read_text())
    edit(saved)
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    with pytest.raises(AdapterError, match=cause):
        check_upload(tmp_path, Tokenizer(base), len(base))


@pytest.mark.parametrize(("name", "mebibytes"), [("generation_config.json", 1), ("tokenizer_config.json", 64)])
def test_a_huge_file_is_refused_unread(name, mebibytes, tmp_path):
    with open(tmp_path / name, "wb") as file:
        file.truncate((mebibytes << 20) + 1)
    with pytest.raises(AdapterError, match=f"{name} may have at most {mebibytes} MiB"):
        check_upload(tmp_path, None, 300)
