"""This module reads a GGUF file's tokens, with the types and roles that llama.cpp gives them.

llama.cpp fills in ids that a file leaves out, and overrides the types of some tokens, which it
knows by their text.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any


class TokenType(IntEnum):
    UNDEFINED = 0
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6

    @classmethod
    def _missing_(cls, value: object) -> "TokenType":
        return cls.UNDEFINED


SPECIAL_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL)  # These are left out of generated text.
# These are matched whole, before a text is split.
ADDED_TYPES = (*SPECIAL_TYPES, TokenType.USER_DEFINED)

# A role's key is tokenizer.ggml.ROLE_token_id.
# These are the ids of a file without it, by the tokenizer's model.
_DEFAULT_IDS = {"llama": {"bos": 1, "eos": 2, "unknown": 0}, "gpt2": {"bos": 11, "eos": 11}}
_OLDER_ROLE_NAMES = {"prefix": "fim_pre", "suffix": "fim_suf", "middle": "fim_mid"}
# A role that has no id goes to a token with one of these texts, which becomes a control token.
_ROLE_TEXTS = {
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <\uff5cfim\u2581begin\uff5c> <PRE> \u2581<PRE> "
    "<|code_prefix|> <|prefix|> <|plamo:fim_prefix|>",
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <\uff5cfim\u2581hole\uff5c> <SUF> \u2581<SUF> "
    "<|code_suffix|> <|suffix|> <|plamo:fim_suffix|>",
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <\uff5cfim\u2581end\uff5c> <MID> \u2581<MID> "
    "<|code_middle|> <|middle|> <|plamo:fim_middle|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|> <|plamo:file_separator|>",
}
ROLES = ("bos", "eos", "eot", "eom", "unknown", "padding", *_ROLE_TEXTS, *_OLDER_ROLE_NAMES)
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Each of these ends generation and is a control token, whatever the file says.
_END_TEXTS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|im_end|>",
    "<|ifm|im_end|>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "</s>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[EOS]",
    "[e~[",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
# These are always printed.
_HARMONY_MARKS = ("<|channel|>", "<|message|>", "<|start|>", "<|constrain|>")
# Beside one of these sets, <|end|> only ends a message within a reply.
_HARMONY_ENDS = (
    {"<|return|>", "<|call|>"},
    {"<|return|>", "<|calls|>"},
    {"<|flush|>", "<|call|>"},
    {"<|flush|>", "<|calls|>"},
)


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    types: list[TokenType]
    roles: dict[str, int]  # These are token ids, by roles such as "bos".
    end_tokens: frozenset[int]


def read_vocabulary(keys: dict[str, Any]) -> Vocabulary:
    """Reads the vocabulary from the file's `tokenizer.ggml` keys, which are given without that prefix."""
    tokens = [text or f"[EMPTY_{token}]" for token, text in enumerate(keys["tokens"])]
    ids = {text: token for token, text in enumerate(tokens)}
    stated_types = keys.get("token_type", [TokenType.NORMAL] * len(tokens))
    types = [TokenType(number) for number in stated_types[: len(tokens)]]
    if len(types) < len(tokens):
        raise ValueError(f"it has {len(tokens)} tokens, and token_type has {len(types)} entries.")

    roles = stated_roles(keys, len(tokens))
    for role, texts in _ROLE_TEXTS.items():
        candidates = [ids[text] for text in texts.split() if text in ids]
        if candidates and role not in roles:
            roles[role] = candidates[0]
            types[candidates[0]] = TokenType.CONTROL

    ends = {ids[text] for text in _END_TEXTS if text in ids}
    for token in ends:
        types[token] = TokenType.CONTROL
    ends |= stated_ends(keys, roles)

    for text in ids.keys() & _HARMONY_MARKS:
        types[ids[text]] = TokenType.USER_DEFINED
    if "<|end|>" in ids and any(ids.keys() >= texts for texts in _HARMONY_ENDS):
        ends.remove(ids["<|end|>"])
        types[ids["<|end|>"]] = TokenType.USER_DEFINED
    # In the vocabularies that have these marks, </s> is the HTML tag.
    has_html_tag = "<|tool_response>" in ids or '<rfl:parameter name="' in ids or ids.get("<|plamo:eos|>") in ends
    if has_html_tag and "</s>" in ids:
        ends.remove(ids["</s>"])
        types[ids["</s>"]] = TokenType.NORMAL
    return Vocabulary(tokens=tokens, types=types, roles=roles, end_tokens=frozenset(ends))


def stated_roles(keys: dict[str, Any], vocab_size: int) -> dict[str, int]:
    """Returns each role's token id, by the file's keys or their defaults.

    An id past the vocabulary is ignored.
    """
    defaults = _DEFAULT_IDS.get(keys.get("model", ""), {})
    roles = {}
    for role in ROLES:
        for token in (defaults.get(role), keys.get(f"{role}_token_id")):
            if token is None:
                continue
            if type(token) is not int:
                raise ValueError(f"its {role}_token_id is no token id.")
            if 0 <= token < vocab_size:
                roles[_OLDER_ROLE_NAMES.get(role, role)] = token
    return roles


def stated_ends(keys: dict[str, Any], roles: dict[str, int]) -> set[int]:
    """Returns the end tokens that are known by their ids. Ollama's files have a list of them."""
    return {roles[role] for role in _ENDING_ROLES if role in roles} | set(keys.get("eos_token_ids", ()))
