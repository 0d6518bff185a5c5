"""A GGUF file's tokenizer, chat template and generation defaults. The token ids and the text are llama.cpp's."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from compile_engine.errors import CompileEngineError, UnsupportedModelError, first_line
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

_PREFIX = "tokenizer.ggml."
_READ = re.compile(
    rf"""
      ggml\.(model|pre|tokens|token_type|scores|merges|add_space_prefix|normalizer\.nfc|suppress_tokens)
    | ggml\.(({"|".join(ROLES)})_token_id|eos_token_ids|add_[be]os_token)
    | chat_template(\..+)?
    """,
    re.VERBOSE,
)
_HARMLESS = re.compile(
    r"""
      ggml\.((seperator|separator|cls|mask)_token_id|token_type_count)  # for encoders
    | ggml\.add_(sep|seperator|separator|cls|mask|unknown|padding)_token  # nothing acts on these for a single text
    | ggml\.(bos|unknown|padding|seperator|cls|mask)_token_ids  # Ollama's other candidates for a role
    | ggml\.clean_spaces  # llama.cpp does not apply it to generated text
    | chat_templates  # the names of the other templates
    | huggingface\.json  # a copy of the original tokenizer
    """,
    re.VERBOSE,
)
# These are not implemented, and change nothing while they are false or empty.
_SWITCHES = re.compile(
    r"ggml\.(normalizer\.(lowercase|strip_accents)|remove_extra_whitespaces|precompiled_charsmap|dna_auto_tags)"
)
_UNPRINTED_TYPES = (TokenType.UNUSED, TokenType.UNDEFINED)
_MARK = "\ufdd2"  # a noncharacter, which singles a token out for the decoder
_NEVER_STRIP = ("<unk>", "<s>", "<|endoftext|>")


def tokenizer_of(file: GGUFFile) -> Any:
    """Returns a transformers tokenizer, or None if the file has no vocabulary."""
    keys = keys_under(file, _PREFIX)
    if "tokens" not in keys:
        return None
    with _reading(file):
        _check_keys(file, keys)
        return _tokenizer(file, keys)


def generation_fields(file: GGUFFile) -> dict[str, Any]:
    """Returns the sampling defaults and the end tokens, as a generation config names them."""
    keys = keys_under(file, _PREFIX)
    fields = sampling_fields(file)
    with _reading(file):
        if "tokens" in keys:
            ends = set(read_vocabulary(keys).end_tokens)
        else:
            ends = stated_ends(keys, stated_roles(keys, file.tensors["token_embd.weight"].shape[0]))
        if "suppress_tokens" in keys:
            fields["suppress_tokens"] = [token for token in keys["suppress_tokens"] if token >= 0]
    return fields | {"eos_token_id": sorted(ends)}


@contextmanager
def _reading(file: GGUFFile) -> Iterator[None]:
    try:
        yield
    except UnsupportedModelError as error:
        problem = f"{file.path} has {error}, which is not supported."
        raise UnsupportedModelError(f"{problem} Name the original model's tokenizer with tokenizer=.") from None
    except Exception as error:  # a value may be of any type, and tokenizers raises a bare Exception
        reason = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise CompileEngineError(f"Cannot read the tokenizer of {file.path}: {reason}") from None


def _check_keys(file: GGUFFile, keys: dict[str, Any]) -> None:
    model = keys["model"]
    if model != "llama" and not (model == "gpt2" and keys.get("pre") in SPLITTINGS):
        raise UnsupportedModelError(f"the tokenizer {model!r} with the pre-tokenizer {keys.get('pre')!r}")
    for key, value in keys_under(file, "tokenizer.").items():
        if key == "ggml.metaspace.prepend_scheme":  # for SentencePiece, llama.cpp goes by add_space_prefix alone
            is_known = value == "never" or (model == "llama" and value in ("first", "always"))
        else:
            is_known = bool(
                _READ.fullmatch(key) or _HARMLESS.fullmatch(key) or (_SWITCHES.fullmatch(key) and not value)
            )
        if not is_known:
            raise UnsupportedModelError(f"the key {'tokenizer.' + key!r}")


def _tokenizer(file: GGUFFile, keys: dict[str, Any]) -> Any:
    vocabulary = read_vocabulary(keys)
    spellings = _spellings(vocabulary)
    if keys["model"] == "gpt2":
        backend = _byte_level(keys, vocabulary, spellings)
        adds_bos = keys.get("add_bos_token", SPLITTINGS[keys["pre"]].adds_bos)
    else:
        backend = _sentencepiece(keys, vocabulary, spellings)
        adds_bos = keys.get("add_bos_token", True)
    backend.add_tokens(_added_tokens(vocabulary, spellings, str(file.metadata.get("general.name", ""))))

    roles = vocabulary.roles
    before = ["bos"] if adds_bos else []
    after = ["eos"] if keys.get("add_eos_token") else []
    framing = [{"id": role, "ids": [roles[role]], "tokens": [spellings[roles[role]]]} for role in (*before, *after)]
    backend.post_processor = processors.TemplateProcessing([*before, "$A", *after], special_tokens=framing)

    templates = keys_under(file, "tokenizer.chat_template.")
    if "tokenizer.chat_template" in file.metadata:
        templates["default"] = file.metadata["tokenizer.chat_template"]
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=templates if len(templates) > 1 else templates.get("default"),
        model_input_names=["input_ids", "attention_mask"],
    )
    tokenizer.frames_chats = True
    # Given to the constructor, a role would make its token special. In a GGUF file only the token's type does.
    for name, role in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items():
        if role in roles:
            setattr(tokenizer, f"{name}_token", spellings[roles[role]])
    if adds_bos and vocabulary.types[roles["bos"]] not in ADDED_TYPES:
        tokenizer.bos_token = ""  # a template's spelling of it would be tokenized as text, after the real one
    return tokenizer


def _spellings(vocabulary: Vocabulary) -> list[str]:
    """Returns the tokens' texts for the backend. llama.cpp neither matches nor prints an unused token.

    Those at the end pad the embedding, and are left out, as in the original tokenizer. Any others are marked.
    """
    spellings = [
        _MARK + text if kind in _UNPRINTED_TYPES else text
        for text, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
    ]
    needed = max(vocabulary.roles.values(), default=0) + 1
    while len(spellings) > needed and vocabulary.types[len(spellings) - 1] in _UNPRINTED_TYPES:
        spellings.pop()
    text, count = Counter(spellings).most_common(1)[0]
    if count > 1:
        raise UnsupportedModelError(f"the token {text!r} more than once")
    return spellings


def _added_tokens(vocabulary: Vocabulary, spellings: list[str], model_name: str) -> list[AddedToken]:
    # Phi-3's tokens take the white space after them. No key says so, and llama.cpp goes by the model's name.
    strips = re.search("phi-?3", model_name.lower()) is not None
    added = []
    for text, kind in zip(spellings, vocabulary.types, strict=False):
        if kind in (*ADDED_TYPES, *_UNPRINTED_TYPES):
            rstrip = strips and text not in _NEVER_STRIP
            special = kind in (*SPECIAL_TYPES, *_UNPRINTED_TYPES)
            added.append(AddedToken(text, normalized=False, special=special, rstrip=rstrip))
    return added


def _byte_level(keys: dict[str, Any], vocabulary: Vocabulary, spellings: list[str]) -> Tokenizer:
    if TokenType.BYTE in vocabulary.types:
        raise UnsupportedModelError("tokens of the type BYTE in a byte-level vocabulary")
    splitting = SPLITTINGS[keys["pre"]]
    ids = {text: token for token, text in enumerate(spellings)}
    merges = [tuple(merge.split(" ")) for merge in dict.fromkeys(keys["merges"])]  # a repeated one keeps its first rank
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.ignores_merges))
    if keys.get("normalizer.nfc"):
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])

    # An added token is plain text, but ByteLevel reads the é of "café" as a byte, unless the token has a foreign mark.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    misread = [
        re.escape(text)
        for text, kind in zip(spellings, vocabulary.types, strict=False)
        if kind in ADDED_TYPES and not text.isascii() and set(text) <= alphabet
    ]
    steps: list[decoders.Decoder] = [decoders.ByteLevel()]
    if misread:
        marking = decoders.Replace(Regex(rf"\A(?=(?:{'|'.join(misread)})\z)"), _MARK)
        steps = [marking, *steps, decoders.Replace(_MARK, "")]
    backend.decoder = _decoder(steps, spellings)
    return backend


def _sentencepiece(keys: dict[str, Any], vocabulary: Vocabulary, spellings: list[str]) -> Tokenizer:
    scores = keys.get("scores", [0.0] * len(spellings))
    backend = Tokenizer(sentencepiece_model(vocabulary, spellings, scores))
    normalizing: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if keys.get("add_space_prefix", True):  # before the text, and after each added token
        normalizing.insert(0, normalizers.Prepend(SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    if keys.get("normalizer.nfc"):
        normalizing.insert(0, normalizers.NFC())
    backend.normalizer = normalizers.Sequence(normalizing)
    backend.decoder = _decoder(decoding, spellings)
    return backend


def _decoder(steps: list[decoders.Decoder], spellings: list[str]) -> decoders.Decoder:
    """Chains the steps, after one that erases unused tokens if there are any."""
    if any(text.startswith(_MARK) for text in spellings):
        steps = [decoders.Replace(Regex(rf"\A{_MARK}[\s\S]*"), ""), *steps]
    return decoders.Sequence(steps)
