"""This module reads a GGUF file's tokenizer, chat template and generation defaults.

The tokenizer gives the token ids and the text that llama.cpp gives.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from compile_engine.errors import CompileEngineError, UnsupportedModelError
from compile_engine.hf.files.malformed import reason_for
from compile_engine.hf.gguf.keys import keys_under, sampling_fields
from compile_engine.hf.gguf.pieces import SPACE, sentencepiece_model
from compile_engine.hf.gguf.splits import SPLITTINGS
from compile_engine.hf.gguf.vocabulary import (
    ADDED_TYPES,
    ROLES,
    SPECIAL_TYPES,
    TokenType,
    Vocabulary,
    read_vocabulary,
    stated_ends,
    stated_roles,
)
from compile_engine.quant.gguf_file import GGUFFile

_USED_KEYS = re.compile(
    rf"""
      ggml\.(model|pre|tokens|token_type|scores|merges|add_space_prefix|normalizer\.nfc|suppress_tokens)
    | ggml\.(({"|".join(ROLES)})_token_id|eos_token_ids|add_[be]os_token)
    | chat_template(\..+)?
    """,
    re.VERBOSE,
)
_HARMLESS_KEYS = re.compile(
    r"""
      ggml\.((seperator|separator|cls|mask)_token_id|token_type_count)  # These are for encoders.
    | ggml\.add_(sep|seperator|separator|cls|mask|unknown|padding)_token  # Nothing acts on these for a single text.
    | ggml\.(bos|unknown|padding|seperator|cls|mask)_token_ids  # Ollama lists other candidates for a role.
    | ggml\.clean_spaces  # llama.cpp does not apply it to generated text.
    | chat_templates  # It names the other templates.
    | huggingface\.json  # It is a copy of the original tokenizer.
    """,
    re.VERBOSE,
)
# These are not implemented, and change nothing while they are false or empty.
_SWITCHES = re.compile(
    r"ggml\.(normalizer\.(lowercase|strip_accents)|remove_extra_whitespaces|precompiled_charsmap|dna_auto_tags)"
)
_UNPRINTED_TYPES = (TokenType.UNUSED, TokenType.UNDEFINED)
_MARK = "\ufdd2"  # This noncharacter singles a token out for the decoder.
_NEVER_STRIP = ("<unk>", "<s>", "<|endoftext|>")
_ROLE_ATTRIBUTES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}


class GGUFText:
    """A GGUFText gives a file's tokenizer and its generation defaults, which share one reading of the vocabulary."""

    def __init__(self, file: GGUFFile) -> None:
        self._file = file
        self._keys = keys_under(file, "tokenizer.ggml.")

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return read_vocabulary(self._keys)

    def tokenizer(self) -> Any:
        """Returns a new transformers tokenizer, or None if the file has no vocabulary."""
        if "tokens" not in self._keys:
            return None
        with _reporting_errors(self._file):
            _check_keys(self._file, self._keys)
            return _build_tokenizer(self._file, self._keys, self._vocabulary)

    def generation_fields(self) -> dict[str, Any]:
        """Returns the sampling defaults and the end tokens, as a generation config names them."""
        fields = sampling_fields(self._file)
        with _reporting_errors(self._file):
            fields["eos_token_id"] = sorted(self._end_tokens())
            if "suppress_tokens" in self._keys:
                fields["suppress_tokens"] = [token for token in self._keys["suppress_tokens"] if token >= 0]
        return fields

    def _end_tokens(self) -> Collection[int]:
        if "tokens" in self._keys:
            return self._vocabulary.end_tokens
        vocab_size = self._file.tensors["token_embd.weight"].shape[0]
        return stated_ends(self._keys, stated_roles(self._keys, vocab_size))


@contextmanager
def _reporting_errors(file: GGUFFile) -> Iterator[None]:
    """Completes the errors of its body.

    An UnsupportedModelError there only names what the file has.
    """
    try:
        yield
    except UnsupportedModelError as error:
        problem = f"{file.path} has {error}, which is not supported."
        raise UnsupportedModelError(f"{problem} Name the original model's tokenizer with tokenizer=.") from None
    except Exception as error:
        # A value may be of any type, and tokenizers raises a bare Exception.
        raise CompileEngineError(f"Cannot read the tokenizer of {file.path}: {reason_for(error)}") from None


def _check_keys(file: GGUFFile, keys: dict[str, Any]) -> None:
    model = keys["model"]
    is_supported = model == "llama" or (model == "gpt2" and keys.get("pre") in SPLITTINGS)
    if not is_supported:
        raise UnsupportedModelError(f"the tokenizer {model!r} with the pre-tokenizer {keys.get('pre')!r}")
    for key, value in keys_under(file, "tokenizer.").items():
        if not _is_known_key(key, value, model):
            raise UnsupportedModelError(f"the key {'tokenizer.' + key!r}")


def _is_known_key(key: str, value: Any, model: str) -> bool:
    if key == "ggml.metaspace.prepend_scheme":
        # For SentencePiece, llama.cpp goes by add_space_prefix alone.
        return value == "never" or (model == "llama" and value in ("first", "always"))
    if _SWITCHES.fullmatch(key):
        return not value
    return bool(_USED_KEYS.fullmatch(key) or _HARMLESS_KEYS.fullmatch(key))


def _build_tokenizer(file: GGUFFile, keys: dict[str, Any], vocabulary: Vocabulary) -> Any:
    spellings = _spellings(vocabulary)
    if keys["model"] == "gpt2":
        backend = _byte_level(keys, vocabulary, spellings)
        adds_bos = keys.get("add_bos_token", SPLITTINGS[keys["pre"]].adds_bos)
    else:
        backend = _sentencepiece(keys, vocabulary, spellings)
        adds_bos = keys.get("add_bos_token", True)
    model_name = str(file.metadata.get("general.name", ""))
    backend.add_tokens(_added_tokens(vocabulary, spellings, model_name))
    roles = vocabulary.roles
    backend.post_processor = _framing(roles, spellings, adds_bos, adds_eos=keys.get("add_eos_token", False))

    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=_chat_template(file),
        model_input_names=["input_ids", "attention_mask"],
    )
    tokenizer.frames_chats = True
    # Given to the constructor, a role would make its token special.
    # In a GGUF file only the token's type does.
    for role, attribute in _ROLE_ATTRIBUTES.items():
        if role in roles:
            setattr(tokenizer, attribute, spellings[roles[role]])
    if adds_bos and vocabulary.types[roles["bos"]] not in ADDED_TYPES:
        # A template's spelling of it would be tokenized as text, after the real one.
        tokenizer.bos_token = ""
    return tokenizer


def _framing(roles: dict[str, int], spellings: list[str], adds_bos: bool, adds_eos: bool) -> Any:
    """Returns the post-processor that puts BOS before a text and EOS after it, as far as they are asked for."""
    template = ["$A"]
    if adds_bos:
        template.insert(0, "bos")
    if adds_eos:
        template.append("eos")
    special_tokens = [
        {"id": role, "ids": [roles[role]], "tokens": [spellings[roles[role]]]} for role in template if role != "$A"
    ]
    return processors.TemplateProcessing(template, special_tokens=special_tokens)


def _chat_template(file: GGUFFile) -> Any:
    """Returns the file's templates by name if it has several, and else its default template or None."""
    templates = keys_under(file, "tokenizer.chat_template.")
    if "tokenizer.chat_template" in file.metadata:
        templates["default"] = file.metadata["tokenizer.chat_template"]
    if len(templates) > 1:
        return templates
    return templates.get("default")


def _spellings(vocabulary: Vocabulary) -> list[str]:
    """Returns the tokens' texts for the backend.

    llama.cpp neither matches nor prints an unused token. Those at the end pad the embedding, and
    are left out, as in the original tokenizer. Any others are marked.
    """
    spellings = [
        _MARK + text if token_type in _UNPRINTED_TYPES else text
        for text, token_type in zip(vocabulary.tokens, vocabulary.types, strict=True)
    ]
    min_length = max(vocabulary.roles.values(), default=0) + 1
    while len(spellings) > min_length and vocabulary.types[len(spellings) - 1] in _UNPRINTED_TYPES:
        spellings.pop()
    text, count = Counter(spellings).most_common(1)[0]
    if count > 1:
        raise UnsupportedModelError(f"the token {text!r} more than once")
    return spellings


def _added_tokens(vocabulary: Vocabulary, spellings: list[str], model_name: str) -> list[AddedToken]:
    # Phi-3's tokens take the white space after them.
    # No key says so, and llama.cpp goes by the model's name.
    strips_after = re.search("phi-?3", model_name.lower()) is not None
    added = []
    for text, token_type in zip(spellings, vocabulary.types, strict=False):
        if token_type in ADDED_TYPES + _UNPRINTED_TYPES:
            rstrip = strips_after and text not in _NEVER_STRIP
            special = token_type in SPECIAL_TYPES + _UNPRINTED_TYPES
            added.append(AddedToken(text, normalized=False, special=special, rstrip=rstrip))
    return added


def _byte_level(keys: dict[str, Any], vocabulary: Vocabulary, spellings: list[str]) -> Tokenizer:
    if TokenType.BYTE in vocabulary.types:
        raise UnsupportedModelError("tokens of the type BYTE in a byte-level vocabulary")
    splitting = SPLITTINGS[keys["pre"]]
    ids = {text: token for token, text in enumerate(spellings)}
    # A repeated merge keeps its first rank.
    merges = [tuple(merge.split(" ")) for merge in dict.fromkeys(keys["merges"])]
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.ignores_merges))
    if keys.get("normalizer.nfc"):
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])

    # An added token is plain text, but ByteLevel reads the é of "café" as a byte, unless the token
    # has a foreign mark.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    misread = [
        re.escape(text)
        for text, token_type in zip(spellings, vocabulary.types, strict=False)
        if token_type in ADDED_TYPES and not text.isascii() and set(text) <= alphabet
    ]
    steps: list[decoders.Decoder] = [decoders.ByteLevel()]
    if misread:
        marking = decoders.Replace(Regex(rf"\A(?=(?:{'|'.join(misread)})\z)"), _MARK)
        steps = [marking, *steps, decoders.Replace(_MARK, "")]
    backend.decoder = _chain_decoders(steps, spellings)
    return backend


def _sentencepiece(keys: dict[str, Any], vocabulary: Vocabulary, spellings: list[str]) -> Tokenizer:
    scores = keys.get("scores", [0.0] * len(spellings))
    backend = Tokenizer(sentencepiece_model(vocabulary, spellings, scores))
    normalizing: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if keys.get("add_space_prefix", True):  # It comes before the text, and after each added token.
        normalizing.insert(0, normalizers.Prepend(SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    if keys.get("normalizer.nfc"):
        normalizing.insert(0, normalizers.NFC())
    backend.normalizer = normalizers.Sequence(normalizing)
    backend.decoder = _chain_decoders(decoding, spellings)
    return backend


def _chain_decoders(steps: list[decoders.Decoder], spellings: list[str]) -> decoders.Decoder:
    """Chains the steps, after one that erases unused tokens if there are any."""
    if any(text.startswith(_MARK) for text in spellings):
        steps = [decoders.Replace(Regex(rf"\A{_MARK}[\s\S]*"), ""), *steps]
    return decoders.Sequence(steps)
