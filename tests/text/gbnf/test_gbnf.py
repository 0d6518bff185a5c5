"""GBNF means what it does in llama.cpp."""

import random

import pytest

from compile_engine import RequestError
from compile_engine.text.gbnf import lexemes
from compile_engine.text.gbnf.lark import gbnf_to_lark
from tests.text.gbnf import grammars
from tests.text.gbnf.grammars import ALPHABET, WORDS, accepts, compiled_here, token, vocabulary


def check_random_grammars(seeds):
    checked = 0
    for seed in seeds:
        rng = random.Random(seed)
        rules = grammars.random_rules(rng)
        expected = grammars.language(rules)
        if expected is None:
            continue
        text = grammars.spelled(rules, rng)
        start = compiled_here(text)
        assert grammars.written_language(start) == expected, text
        for sentence in rng.sample(sorted(expected), min(len(expected), 5)):
            assert accepts(start, sentence), (text, sentence)
        checked += 1
    assert checked > len(seeds) / 2


def test_random_grammars_accept_their_languages():
    check_random_grammars(range(300))


@pytest.mark.slow
def test_many_random_grammars_accept_their_languages():
    check_random_grammars(range(300, 6000))


def test_a_grammar_too_large_to_search_for_lexemes_keeps_its_language(monkeypatch):
    monkeypatch.setattr(lexemes, "_MAX_STEPS", 0)
    check_random_grammars(range(60))


@pytest.mark.parametrize(
    ("grammar", "sentences", "others"),
    [
        (r'root ::= "d\u00e9cade \xE9\U0001F600"', ["décade é😀"], []),
        (r'root ::= "\t\r\n\\\"\[\]\-"', ['\t\r\n\\"[]-'], []),
        ('root ::= "a\tb\nc/#\x7f"', ["a\tb\nc/#\x7f"], []),
        (r"root ::= [\u0410-\u044F]+", ["Яб"], ["a"]),
        (r'root ::= [^\u0000-\u001F"]+', ["a😀"], ["\n", '"']),
        ('root ::= "a" . "z"', ["a\nz", "a\rz", "a😀z"], ["az", "aéez"]),
        ('root ::= "a\r\n" | "b\r"', ["a\r\n", "b\r"], ["a\n", "b\n"]),
        ("root ::= [^\r\n]+", ["a"], ["\r", "\n"]),
        ("root ::= [+--]", ["+", ",", "-"], ["."]),
        ("root ::= [-a] [a-] [a\\-c]", ["---", "aac"], ["aab"]),
        ("root ::= [a&&b~~c^[:]+", ["a&b~c^[:"], ["d"]),
        (r"root ::= [\\d]", ["\\", "d"], ["1"]),
        ('root ::= [z-a] | [] [^] "x"', ["x"], ["z", "m", "ax"]),
        (r'root ::= [\uD7FF-\uE000] | "\uD800" | [\U0010FFFF-\UFFFFFFFF]', ["\ud7ff", "\ue000", "\U0010ffff"], []),
        ('root ::= "ab"{2} "c"{ 1 , 2 } "d"{0} "e"{1,}?', ["ababc", "ababccee"], ["abbc", "ababccc", "ababcd"]),
        ('root ::= [ab]{0,3000} "."', ["a" * 3000 + "."], ["a" * 3001 + "."]),
        ('root ::= | "a" |\n "b" # a comment | "c"', ["", "a", "b"], ["c"]),
        ('\ufeffroot ::=\r\n  ("a"\r\n  "b")\r\n', ["ab"], []),
        ('root ::= a\ra ::= "x"\na ::= "y"', ["y"], ["x"]),
        ('start ::= "s"\nroot ::= start a-b a_b aB 1\na-b ::= "1"\na_b ::= "2"\naB ::= "3"\n1 ::= "4"', ["s1234"], []),
        ('root ::= text "." | "(" root ")"\ntext ::= [^\\n]+', ["a.", "a.b.", "(a.)"], ["a"]),
        ('root ::= n "." [0-9] | "(" root ")"\nn ::= [0-9]+ ("." [0-9]+)?', ["1.2", "(1.2.3)"], ["1"]),
        ('root ::= "ab" "c" | "a" ("bd" | "(" root)', ["abc", "abd", "a(abd"], ["ab"]),
        ('root ::= "é"+ "è" | "(" root', ["ééè"], ["é"]),
        ('root ::= root "+" root | "x"', ["x+x+x"], ["x+"]),
    ],
)
def test_a_grammar_means_what_it_does_in_llama_cpp(grammar, sentences, others):
    start = compiled_here(grammar)
    assert [text for text in sentences + others if accepts(start, text)] == sentences


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        (r'root ::= "\d"', "a known escape in line 1"),
        (r'root ::= "\u12"', "a known escape"),
        ('root ::= "a"\r  | "b"', "a rule's name in line 2"),
        ('root ::= "a" b ::= "c"', "the end of the line"),
        ('root ::= ("a"', r"'\)' in line 1, at its end"),
        ("root ::= [a", "the end of a string or of a class"),
        ('root ::= * "a"', "the end of the line"),
        ('root ::= "a"{2,1}', "an upper bound of at least 2"),
        ('root ::= "a"{,1}', "a number"),
        ('root ::= "a"{' + "9" * 5000 + "}", "a number of at most"),
        ("root ::= a", "does not define the rule 'a'"),
        ('a ::= "a"', "does not define the rule 'root'"),
        ("root ::= " + "(" * 257 + ")" * 257, "nested more than 256"),
        ("root ::= <nothing>", "not one token"),
        ("root ::= <[100000]>", "names the token 100000"),
        ('root ::= !<think>* "a"', "both text and a negated token"),
        ("hello", "is not GBNF"),
    ],
    ids=lambda each: each[:30],
)
def test_a_wrong_grammar_is_refused_with_its_cause(grammar, cause):
    with pytest.raises(RequestError, match=cause):
        compiled_here(grammar)


def allowed_after(grammar, *names):
    matcher = compiled_here(grammar).copy()
    for name in names:
        assert matcher.allows(token(name))
        matcher.accept(token(name))
    table = grammars.byte_tokenizer().get_vocab()
    return {name for name, token_id in table.items() if name != "<unused>" and matcher.allows(token_id)}


def test_a_grammar_may_name_tokens():
    everything = grammars.byte_tokenizer().get_vocab().keys() - {"<unused>"}
    thinking = 'root ::= <think> !</think>* </think> "x"'
    assert allowed_after(thinking) == {"<think>"}
    assert allowed_after(thinking, "<think>", "ab", "<think>") == everything - {"</s>"}
    assert allowed_after(thinking, "<think>", "</think>") == {"x"}
    assert allowed_after('root ::= "xy" <think> "z"', "x", "y") == {"<think>"}
    assert allowed_after('root ::= "xy" <think> "z"', "x", "y", "<think>") == {"z"}


def test_sets_of_tokens_may_overlap():
    grammar = f'root ::= <[{token("a")}-{token("c")}]> "x" | <[{token("c")},{token("e")}]> "y" | !<[{token("a")}]> "z"'
    assert [allowed_after(grammar, name) for name in "abcd"] == [{"x"}, {"x", "z"}, {"x", "y", "z"}, {"z"}]


def test_a_token_that_is_named_is_not_text():
    assert allowed_after(f'root ::= [ab]* "." <[{token("ab")}]>') == {"a", "b", "aa", "ba", "bb", "aab", "aba", "."}


def test_masks_have_the_tokens_of_several_characters_that_fit():
    """Such a token may cross the end of a lexeme. Drafts that were rolled back must leave no trace either."""
    table = vocabulary().table
    for seed in range(150):
        rng = random.Random(seed)
        rules = grammars.random_rules(rng)
        if grammars.language(rules) is None:
            continue
        start = compiled_here(grammars.spelled(rules, rng))
        matcher = start.copy()
        text = ""
        while len(text) < 8 and not matcher.is_complete:
            words = [word for word in ["a", "b", "\n", *WORDS] if matcher.allows(table.greedy_tokenize(word)[0])]
            fitting = [word for word in ["a", "b", "\n", *WORDS] if start.after(text + word)]
            if not matcher.may_end and sum(bool(start.after(text + char)) for char in ALPHABET) < 2:
                assert set(words) <= set(fitting)  # fixed text has only its own tokens
            else:
                assert words == fitting, (seed, text)
            if not words:
                break
            matcher.draft_masks(table.greedy_tokenize(rng.choice(words)))
            word = rng.choice(words)
            matcher.accept(table.greedy_tokenize(word)[0])
            text += word


def test_parts_that_cannot_swallow_what_follows_stay_lexemes():
    """Otherwise the parser would run for each character of each token in a string."""
    grammar = r"""root ::= string | "[" space (root ("," space root)*)? "]" space
    string ::= "\"" ([^"\\] | "\\" .)* "\"" space
    space ::= [ \n]*"""
    rules = [line for line in gbnf_to_lark(grammar, None, 0, []).lark.splitlines() if line.startswith("r")]
    assert len(rules) == 6  # root, the list, and the two groups and two repetitions in that
