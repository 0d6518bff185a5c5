"""This module says how llama.cpp splits text before byte-level BPE, for each supported `tokenizer.ggml.pre`."""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # Each pattern splits the pieces that the one before has left.
    ignores_merges: bool = False  # A piece that is a token stays whole.
    adds_bos: bool = False  # The file may say otherwise.


_CONTRACTION = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp knows the case of ASCII letters only.
# Any other letter counts as both upper and lower case.
_UPPER = r"[\p{L}\p{M}&&[^a-z]]"
_LOWER = r"[\p{L}\p{M}&&[^A-Z]]"
_CASED_WORD = f"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"

_GPT2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = "|".join((_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES))
_QWEN2 = "|".join((_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES))
_QWEN35 = "|".join((_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES))
_TEKKEN = "|".join((_CASED_WORD, r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES))
_GPT4O = "|".join((f"{_CASED_WORD}(?:{_CONTRACTION})?", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES))

# Each key lists the values that split alike.
_FAMILIES = {
    "gpt-2 phi-2 mpt olmo jais granite-docling": Splitting((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Splitting((r"\p{N}", _GPT2)),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2": Splitting(
        (_LLAMA3,), ignores_merges=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": Splitting((_LLAMA3,)),
    "glm4 glm5": Splitting((_LLAMA3,), ignores_merges=True),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 megrez stablelm2": Splitting((_QWEN2,)),
    "qwen35": Splitting((_QWEN35,)),
    "tekken pixtral": Splitting((_TEKKEN,), ignores_merges=True, adds_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": Splitting((_GPT4O,)),
}
SPLITTINGS = {name: splitting for names, splitting in _FAMILIES.items() for name in names.split()}
