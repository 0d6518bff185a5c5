"""A GGUF file's tokenizer, chat template and sampling defaults."""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from compile_engine.errors import CompileEngineError, UnsupportedModelError, first_line
from compile_engine.hf.private import gguf_backend, gguf_splits
from compile_engine.quant.gguf_file import GGUFFile

# transformers splits text as GPT-2 does for any pre-tokenizer that it does not know, and gives wrong ids.
_AS_GPT2 = {"gpt-2", "phi-2", "mpt", "olmo", "jais", "granite-docling"}
_WITH_SINGLE_DIGITS = {"smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"}
_ALIASES = {"stablelm2": "qwen2"}
_LOOKS_UP_WORDS = {"llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken", "lfm2"}  # before any merge
# A file names one end token, or few. llama.cpp also ends at these, by their text.
_TURN_ENDS = {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<end_of_turn>", "<|end|>"}
_HARMONY_ENDS = {"<|return|>", "<|call|>", "<|endoftext|>"}  # there, <|end|> only ends a message
_ADDED = {3: True, 4: False}  # the types of control and of user-defined tokens, and whether each is special
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def _keys(file: GGUFFile, prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}


def tokenizer_of(file: GGUFFile) -> Any:
    """None if the file has no vocabulary."""
    keys = _keys(file, "tokenizer.ggml.")
    if "tokens" not in keys:
        return None
    try:
        return _tokenizer(file, keys)
    except CompileEngineError:
        raise
    except Exception as error:  # a value may be of any type, and tokenizers raises a bare Exception
        raise CompileEngineError(f"Cannot read the tokenizer of {file.path}: {first_line(error)}") from None


def _tokenizer(file: GGUFFile, keys: dict[str, Any]) -> Any:
    kind, tokens, split = keys["model"], keys["tokens"], _ALIASES.get(keys.get("pre", ""), keys.get("pre"))
    if kind not in ("gpt2", "llama") or (
        kind == "gpt2" and split not in {*gguf_splits(), *_AS_GPT2, *_WITH_SINGLE_DIGITS}
    ):
        problem = f"{file.path} has the tokenizer {kind!r} with the pre-tokenizer {split!r}, which is not supported."
        raise UnsupportedModelError(f"{problem} Name the original model's with tokenizer=.")
    if kind == "gpt2":
        backend = _byte_level(keys, split)
    else:
        backend = gguf_backend(file.metadata["general.architecture"], keys | {"tokenizer_type": kind})
    if isinstance(backend.pre_tokenizer, pre_tokenizers.Metaspace) and not keys.get("add_space_prefix", True):
        backend.pre_tokenizer.prepend_scheme = "never"
    roles = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    ids = {role: keys[f"{name}_token_id"] for role, name in roles.items() if f"{name}_token_id" in keys}
    adds = {
        "bos": keys.get("add_bos_token", kind == "llama" or split in _LOOKS_UP_WORDS),
        "eos": keys.get("add_eos_token"),
    }
    before, after = ([role] if adds[role] and role in ids else [] for role in adds)
    special = [{"id": role, "ids": [ids[role]], "tokens": [tokens[ids[role]]]} for role in (*before, *after)]
    backend.post_processor = processors.TemplateProcessing([*before, "$A", *after], special_tokens=special)
    templates = {
        name.removeprefix(".") or "default": text
        for name, text in _keys(file, "tokenizer.chat_template").items()
        if name != "s"
    }
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=templates if len(templates) > 1 else templates.get("default"),
        model_input_names=["input_ids", "attention_mask"],
        **{f"{role}_token": tokens[token] for role, token in ids.items()},
    )
    tokenizer.frames_chats = True
    return tokenizer


def _byte_level(keys: dict[str, Any], split: Any) -> Tokenizer:
    """transformers' own drops the added tokens that have spaces or other than Latin characters, such as DeepSeek's."""
    tokens, merges = keys["tokens"], [tuple(merge.split(" ")) for merge in keys["merges"]]
    vocabulary = {text: token for token, text in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=split in _LOOKS_UP_WORDS))
    pattern = gguf_splits().get(split)
    steps: list[pre_tokenizers.PreTokenizer] = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    steps += [pre_tokenizers.Digits(individual_digits=True)] if split in _WITH_SINGLE_DIGITS else []
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=not pattern)])
    backend.decoder = decoders.ByteLevel()
    added = [(text, kind) for text, kind in zip(tokens, keys.get("token_type", ()), strict=False) if kind in _ADDED]
    backend.add_tokens([AddedToken(text, normalized=False, special=_ADDED[kind]) for text, kind in added])
    return backend


def generation_fields(file: GGUFFile) -> dict[str, Any]:
    """As a generation config names them. One that it has no name for keeps the file's, and is warned of."""
    keys = _keys(file, "tokenizer.ggml.")
    tokens = keys["tokens"] if isinstance(keys.get("tokens"), list) else []
    names = _HARMONY_ENDS if {*tokens} >= _HARMONY_ENDS else _TURN_ENDS
    ends = [keys.get(f"{role}_token_id") for role in ("eos", "eot", "eom")]
    ends += [token for token, text in enumerate(tokens) if text in names]
    sampling = {
        _SAMPLING.get(key, f"general.sampling.{key}"): value for key, value in _keys(file, "general.sampling.").items()
    }
    return sampling | {"eos_token_id": ends}
