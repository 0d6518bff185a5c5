"""This module turns a GGUF file's SentencePiece vocabulary into a BPE model of the tokenizers library.

llama.cpp joins the two neighbors that make the piece with the best score, and of equal ones the
leftmost. The library goes by a ranked list of merges, and has no equal ranks. So the list is
checked where scores are equal.
"""

import random
from collections import defaultdict
from itertools import pairwise, product

from tokenizers import models

from compile_engine.errors import UnsupportedModelError
from compile_engine.hf.gguf.vocabulary import ADDED_TYPES, Vocabulary

SPACE = "\u2581"
_PROBED_SCORES = 16
_PROBED_PIECES_PER_SCORE = 32
_PROBED_LENGTH = 32


def sentencepiece_model(vocabulary: Vocabulary, spellings: list[str], scores: list[float]) -> models.BPE:
    """Builds the model.

    Raises UnsupportedModelError if its merges do not give llama.cpp's tokens.
    """
    ids = {text: token for token, text in enumerate(spellings)}
    # These are the scores of the pieces that a merge can give. An added token is matched before any
    # merge, so it can result from one only if a text spells it with a plain space.
    pieces = {}
    for text, token in ids.items():
        if len(text) > 1 and (vocabulary.types[token] not in ADDED_TYPES or SPACE in text):
            pieces[text] = scores[token]
    merges = _ranked_merges(pieces, ids)
    unknown_token = None
    if "unknown" in vocabulary.roles:
        unknown_token = spellings[vocabulary.roles["unknown"]]
    model = models.BPE(ids, merges, unk_token=unknown_token, byte_fallback=True)

    for probe in _probes_of_ties(pieces, merges):
        expected = _joined_by_score(probe, pieces)
        if not all(text in ids for text in expected):
            continue
        if [token.value for token in model.tokenize(probe)] != expected:
            raise UnsupportedModelError("tokenizer.ggml.scores that give competing pieces the same score")
    return model


def _ranked_merges(pieces: dict[str, float], ids: dict[str, int]) -> list[tuple[str, str]]:
    """Lists each way to make a piece of two tokens, with the best score first."""
    merges = []
    for text in pieces:
        for cut in range(1, len(text)):
            if text[:cut] in ids and text[cut:] in ids:
                merges.append((text[:cut], text[cut:]))

    def rank(merge: tuple[str, str]) -> tuple[float, bool, int]:
        left, right = merge
        # Of equal scores, the leftmost is most often the one that starts a word or that has
        # grown the longest.
        return -pieces[left + right], not left.startswith(SPACE), -len(left)

    return sorted(merges, key=rank)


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
        sample = random.Random(0).sample(tied, min(len(tied), _PROBED_PIECES_PER_SCORE))
        for first, second in product(sample, repeat=2):
            for overlap in range(1, len(second) + 1):
                if first.endswith(second[:overlap]):
                    probes.add(first + second[overlap:])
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
