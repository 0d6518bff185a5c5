"""A GGUF file's SentencePiece vocabulary as a BPE model of the tokenizers library.

llama.cpp joins the two neighbors that make the piece with the best score, and of equal ones the leftmost. The library
goes by a ranked list of merges, and has no equal ranks. So the list is checked where scores are equal.
"""

import random
from collections import defaultdict
from itertools import pairwise, product

from tokenizers import models

from compile_engine.errors import UnsupportedModelError
from compile_engine.hf.gguf.vocabulary import ADDED_TYPES, Vocabulary

SPACE = "\u2581"
_PROBED_SCORES = 16
_PROBED_PIECES = 32  # of each score
_PROBED_LENGTH = 32


def sentencepiece_model(vocabulary: Vocabulary, spellings: list[str], scores: list[float]) -> models.BPE:
    """Raises UnsupportedModelError if no list of merges was found that gives llama.cpp's tokens."""
    ids = {text: token for token, text in enumerate(spellings)}
    # An added token is matched before any merge. Only one that a text spells with a plain space can result from one.
    pieces = {
        text: scores[token]
        for text, token in ids.items()
        if len(text) > 1 and (vocabulary.types[token] not in ADDED_TYPES or SPACE in text)
    }
    merges = [
        (text[:cut], text[cut:])
        for text in pieces
        for cut in range(1, len(text))
        if text[:cut] in ids and text[cut:] in ids
    ]
    # Of equal scores, the leftmost is most often the one that starts a word or that has grown the longest.
    merges.sort(key=lambda pair: (-pieces["".join(pair)], not pair[0].startswith(SPACE), -len(pair[0])))
    unknown = vocabulary.roles.get("unknown")
    model = models.BPE(ids, merges, unk_token=None if unknown is None else spellings[unknown], byte_fallback=True)

    for probe in _probes_of_ties(pieces, merges):
        expected = _joined_by_score(probe, pieces)
        if all(text in ids for text in expected) and [token.value for token in model.tokenize(probe)] != expected:
            raise UnsupportedModelError("tokenizer.ggml.scores that give competing pieces the same score")
    return model


def _probes_of_ties(pieces: dict[str, float], merges: list[tuple[str, str]]) -> set[str]:
    """Returns texts in which two pieces of one score overlap, for a sample of the largest ties."""
    by_score = defaultdict(list)
    for text in dict.fromkeys(map("".join, merges)):
        if len(text) <= _PROBED_LENGTH:
            by_score[pieces[text]].append(text)
    probes = set()
    for tied in sorted(by_score.values(), key=len, reverse=True)[:_PROBED_SCORES]:
        if len(tied) == 1:
            break
        sample = random.Random(0).sample(tied, min(len(tied), _PROBED_PIECES))
        for first, second in product(sample, repeat=2):
            probes |= {first + second[size:] for size in range(1, len(second) + 1) if first.endswith(second[:size])}
    return probes


def _joined_by_score(text: str, pieces: dict[str, float]) -> list[str]:
    """Tokenizes a short text as SentencePiece defines it."""
    symbols = list(text)
    while True:
        pairs = enumerate(map("".join, pairwise(symbols)))
        candidates = [(-pieces[joined], place, joined) for place, joined in pairs if joined in pieces]
        if not candidates:
            return symbols
        _, place, joined = min(candidates)
        symbols[place : place + 2] = [joined]
