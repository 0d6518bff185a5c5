"""Small GGUF files whose vocabularies stand in for published ones."""

import gguf
import numpy as np
from gguf import TokenType
from tokenizers.pre_tokenizers import ByteLevel

from tests.hf.gguf.files import finish

NORMAL, CONTROL, USER_DEFINED, UNUSED = TokenType.NORMAL, TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNUSED
SPACE = "\u2581"


def _keys(typed, keys):
    """A value of a `*_token_id` key may be the token's text. None leaves a key out."""
    tokens = list(typed)
    keys = {"tokens": tokens, "token_type": list(map(int, typed.values()))} | keys
    for key, value in keys.items():
        if key.endswith("_token_id") and isinstance(value, str):
            keys[key] = tokens.index(value)
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}


def byte_level(added=None, merges=("a b",), **keys):
    """Returns the keys of a vocabulary with all bytes, the merges' results, and `added`: types by text."""
    typed = dict.fromkeys([*sorted(ByteLevel.alphabet()), *(merge.replace(" ", "") for merge in merges)], NORMAL)
    typed |= {"<B>": CONTROL, "<E>": CONTROL} | (added or {})
    usual = {"model": "gpt2", "pre": "qwen2", "merges": list(merges), "bos_token_id": "<B>", "eos_token_id": "<E>"}
    return _keys(typed, usual | keys)


def sentencepiece(added=None, pieces=("_H", "_Hi", "__"), **keys):
    """Returns the keys of a vocabulary with `pieces`, best first, in which _ stands for a space."""
    pieces = [piece.replace("_", SPACE) for piece in pieces]
    typed = {"<unk>": TokenType.UNKNOWN, "<s>": CONTROL, "</s>": CONTROL}
    typed |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    typed |= dict.fromkeys([*pieces, *sorted({SPACE, *"".join(pieces)})], NORMAL) | (added or {})
    scores = [-float(number) for number in range(len(typed))]
    return _keys(typed, {"model": "llama", "pre": "default", "scores": scores} | keys)


def write_model(path, keys, says=0):
    """Writes a Llama of one layer with these keys. Its likeliest next token is always `says`."""
    writer = gguf.GGUFWriter(path, "llama")
    sizes = {"block_count": 1, "context_length": 256, "embedding_length": 32, "feed_forward_length": 32}
    sizes |= {"attention.head_count": 2, "attention.layer_norm_rms_epsilon": 1e-5}
    for key, value in ({f"llama.{key}": value for key, value in sizes.items()} | keys).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", np.zeros((32, 32), np.float32))
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(32, np.float32))
    head = np.full((len(keys["tokenizer.ggml.tokens"]), 32), 0.1, np.float32)
    head[says] = 0.11
    writer.add_tensor("token_embd.weight", np.ones_like(head))
    writer.add_tensor("output.weight", head)
    return finish(writer, path)


ROLE_TOKENS = dict.fromkeys(("<|endoftext|>", "<|user|>", "<|end|>"), CONTROL)
HARMONY = dict.fromkeys(("<|return|>", "<|call|>", "<|end|>", "<|channel|>"), CONTROL)
WHOLE_WORD = {"abc": NORMAL}  # no merge makes it
# A vocabulary, a text, and the tokens that llama.cpp gives it. In SentencePiece's, _ stands for a space.
TOKENIZED = {
    "a space before the text": (sentencepiece(), "Hi", "<s> _Hi"),
    "and before one that has its own": (sentencepiece(), " Hi", "<s> _ _Hi"),
    "and after a special token": (sentencepiece(), "Hi</s>Hi", "<s> _Hi </s> _Hi"),
    "no space": (sentencepiece(add_space_prefix=False), "Hi</s> Hi", "<s> H i </s> _Hi"),
    "no BOS": (sentencepiece(add_bos_token=False), "Hi", "_Hi"),
    "EOS as asked": (sentencepiece(add_eos_token=True), "Hi", "<s> _Hi </s>"),
    "an id past the vocabulary": (sentencepiece(bos_token_id=9999), "Hi", "<s> _Hi"),
    "bytes": (sentencepiece(), "é<unk>", "<s> _ <0xC3> <0xA9> <unk>"),
    "the best score first": (sentencepiece(pieces=["bc", "ab"]), "abc", "<s> _ a bc"),
    "the leftmost of equal scores": (
        sentencepiece(pieces=["__", "___"], scores=[0.0] * 262),
        "    ",
        "<s> ___ __",
    ),
    "user-defined spaces": (
        sentencepiece({"  ": USER_DEFINED}, add_space_prefix=False),
        "H  i",
        ["<s>", "H", "  ", "i"],
    ),
    "Phi-3 strips": (
        sentencepiece(ROLE_TOKENS) | {"general.name": "My Phi-3 Mini"},
        "<|user|>\n Hi</s>\t<|endoftext|>\n",
        "<s> <|user|> _Hi </s> <|endoftext|> _ <0x0A>",
    ),
    "others do not": (sentencepiece(ROLE_TOKENS), "<|user|>\n", "<s> <|user|> _ <0x0A>"),
    "no BOS by default": (byte_level(), "ab", "ab"),
    "BOS by the pre-tokenizer": (byte_level(WHOLE_WORD, pre="falcon-h1"), "abc", "<B> abc"),
    "merges only": (byte_level(WHOLE_WORD, pre="smaug-bpe"), "abc", "ab c"),
    "a repeated merge": (byte_level(merges=["a b", "b c", "a b"]), "abc", "ab c"),
    "single digits": (byte_level(merges=["1 2"], pre="smollm"), "12", "1 2"),
    "three digits": (byte_level(merges=["1 2"], pre="dbrx"), "12121", "12 1 2 1"),
    "case splits words": (byte_level(merges=["a B"], pre="gpt-4o"), "aB", "a B"),
    "but only in ASCII": (byte_level(merges=["a Ã"], pre="gpt-4o"), "aÄ", "aÃ Ħ"),
    "a role makes no token special": (byte_level(padding_token_id="a", unknown_token_id="b"), "ab", "ab"),
    "an end's text does": (byte_level({"</s>": NORMAL, "<PRE>": NORMAL}), "a</s><PRE>", "a </s> <PRE>"),
    "an unused token is text": (byte_level({"[1]": UNUSED, "<x>": USER_DEFINED}), "[1]<x>", "[ 1 ] <x>"),
    "an unknown one is not": (byte_level({"[1]": TokenType.UNKNOWN}), "[1]", "[1]"),
}
# A vocabulary, and the tokens at which llama.cpp ends.
ENDINGS = {
    "by text": (
        byte_level(dict.fromkeys(("</s>", "<eos>", "<|im_end|>", "<other>"), CONTROL)),
        "<E> </s> <eos> <|im_end|>",
    ),
    "fill in the middle": (
        byte_level(dict.fromkeys(("<|fim_prefix|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"), NORMAL)),
        "<E> <|fim_pad|> <|repo_name|> <|file_sep|>",
    ),
    "by id": (
        byte_level({"<|fim_pad|>": CONTROL}, eot_token_id="a", eom_token_id="b", fim_pad_token_id="c"),
        "<E> a b c",
    ),
    "Harmony": (byte_level(HARMONY), "<E> <|return|> <|call|>"),
    "Phi-3": (sentencepiece(ROLE_TOKENS), "</s> <|endoftext|> <|end|>"),
    "an HTML tag": (byte_level({"</s>": NORMAL, "<|tool_response>": CONTROL}), "<E> <|tool_response>"),
    "no id": (byte_level(eos_token_id=None), ","),
}


def ids_of(keys, spelled):
    """`spelled` is a list of tokens, or a string of them with spaces between."""
    tokens = keys["tokenizer.ggml.tokens"]
    texts = spelled.split() if isinstance(spelled, str) else spelled
    return [tokens.index(text if text in tokens else text.replace("_", SPACE)) for text in texts]
