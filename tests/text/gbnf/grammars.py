"""Random GBNF grammars with their languages, computed without our reader, and a small vocabulary to follow them in."""

import itertools
from functools import cache

import tokenizers

from compile_engine.text.grammar.matcher import Vocabulary
from compile_engine.text.grammar.response_format import grammar_for
from compile_engine.text.matching.local import GrammarSource
from compile_engine.text.matching.tokens import TokenSource, base_table
from compile_engine.text.matching.worker import compile_grammar

ALPHABET = "ab\néè"  # the last two begin with the same byte
WORDS = [*("".join(pair) for pair in itertools.product(ALPHABET, repeat=2)), "aab", "aba", "ab\n"]
SPECIAL = ["</s>", "<think>", "</think>"]
MAX_LENGTH = 4


@cache
def byte_tokenizer():
    """Has a token for each byte, for each of WORDS and for each of SPECIAL."""
    splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = [splitter.pre_tokenize_str(word)[0][0] for word in WORDS]
    names = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *words]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({name: i for i, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = splitter
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([*SPECIAL, "<unused>"])
    return tokenizer


def token(name):
    return byte_tokenizer().token_to_id(name)


@cache
def vocabulary():
    source = TokenSource(byte_tokenizer().to_str(), token("<unused>"), token("<unused>"))
    return Vocabulary(source, base_table(source))


def compiled_here(grammar):
    """Does in this process what a grammar's own process does."""
    text = grammar_for({"type": "grammar", "grammar": grammar}).text
    source = GrammarSource(text, (), frozenset([token("</s>")]))
    return compile_grammar(source, vocabulary().table, vocabulary().source.size, "The grammar")


def accepts(start, text):
    """Says whether a model can write the text within the masks, byte by byte, and then end."""
    matcher = start.copy()
    for token_id in byte_tokenizer().encode(text).ids:
        if matcher.is_complete or not matcher.allows(token_id):
            return False
        matcher.accept(token_id)
    return matcher.may_end


def random_rules(rng):
    """A rule is a list of alternatives, and each of those a list of items. An item is a tuple, its kind first."""
    names = ["root", "start", "Rule-1"][: rng.randint(1, 3)]

    def alternatives(depth):
        return [[item(depth) for _ in range(rng.choice([0, 1, 1, 2, 2, 3]))] for _ in range(rng.choice([1, 1, 2, 3]))]

    def item(depth):
        kind = rng.choice(
            ["text", "text", "class", "class", "any", "rule", "rule", *["group", "repeat", "repeat"] * depth]
        )
        if kind == "text":
            return kind, "".join(rng.choices(ALPHABET, k=rng.randint(1, 3)))
        if kind == "class":
            return kind, rng.random() < 0.3, [sorted(rng.choices(ALPHABET, k=2)) for _ in range(rng.randint(1, 2))]
        if kind == "rule":
            return kind, rng.choice(names)
        if kind == "group":
            return kind, alternatives(depth - 1)
        if kind == "repeat":
            return kind, item(depth - 1), *rng.choice([(0, None), (1, None), (0, 1), (2, 2), (1, 3), (2, None), (0, 0)])
        return (kind,)

    return {name: alternatives(2) for name in names}


def spelled(rules, rng):
    """Writes the rules as GBNF, with any of the escapes, comments and line ends that it allows."""
    line_end = rng.choice(["\n", "\r\n", "\r"])

    def space(may_break):
        return rng.choice([" ", " ", "\t", *([line_end, f' # "(|{line_end} '] if may_break else [])])

    def char(text):
        code = ord(text)
        return rng.choice([text.replace("\n", r"\n"), rf"\x{code:02x}", rf"\u{code:04X}", rf"\U{code:08x}"])

    def alternatives(choices, is_nested):
        sequences = [space(is_nested).join(item(each, is_nested) for each in items) for items in choices]
        sequences[-1] = sequences[-1] or "()"  # or the next line would belong to this rule
        return f" |{space(True)}".join(sequences)

    def item(node, is_nested):
        match node:
            case "text", text:
                return f'"{"".join(map(char, text))}"'
            case "class", is_negated, ranges:
                spans = (char(first) if first == last else f"{char(first)}-{char(last)}" for first, last in ranges)
                return f"[{'^' * is_negated}{''.join(spans)}]"
            case "rule", name:
                return name
            case "group", choices:
                return f"({space(True)}{alternatives(choices, True)}{space(True)})"
            case "repeat", inner, least, most:
                counts = f"{{{least}, {'' if most is None else most}}}"
                short = {(0, None): "*", (1, None): "+", (0, 1): "?", (2, 2): "{2}"}.get((least, most), counts)
                return item(inner, is_nested) + rng.choice([short, short, f" {counts}"])
        return "."

    lines = [f"{name} ::={space(True)}{alternatives(choices, False)}" for name, choices in rules.items()]
    return line_end.join(["# start: here", *rng.sample(lines, len(lines))])


def language(rules):
    """Returns the sentences over ALPHABET of up to MAX_LENGTH characters, as the least fixed point of the rules.

    It returns None if some rule has none. Such a rule may force text without end, which only isolation survives.
    """

    def joined(heads, tails):
        by_length = [[tail for tail in tails if len(tail) <= room] for room in range(MAX_LENGTH + 1)]
        return {head + tail for head in heads for tail in by_length[MAX_LENGTH - len(head)]}

    def alternatives(choices):
        found = set()
        for items in choices:
            texts = {""}
            for each in items:
                texts = joined(texts, item(each))
            found |= texts
        return found

    def item(node):
        match node:
            case "text", text:
                return {text}
            case "class", is_negated, ranges:
                return {char for char in ALPHABET if any(first <= char <= last for first, last in ranges) != is_negated}
            case "rule", name:
                return known[name]
            case "group", choices:
                return alternatives(choices)
            case "repeat", inner, least, most:
                powers = itertools.accumulate(
                    [item(inner)] * (MAX_LENGTH if most is None else most), joined, initial={""}
                )
                return set().union(*list(powers)[least:])
        return set(ALPHABET)

    known = dict.fromkeys(rules, frozenset())
    while known != (grown := {name: alternatives(choices) for name, choices in rules.items()}):
        known = grown
    return known["root"] if all(known.values()) else None


def written_language(start):
    """Returns what `language` does, by following each text that a matcher takes."""
    found = set()
    pending = [""]
    while pending:
        text = pending.pop()
        matcher = start.after(text)
        if matcher and matcher.may_end:
            found.add(text)
        if matcher and len(text) < MAX_LENGTH:
            pending += [text + char for char in ALPHABET]
    return found
