"""GBNF means what it means in llama.cpp."""

import itertools
import random

import pytest

from tests.grammar.following import EOS
from treadle.grammar.gbnf import gbnf_to_lark

LONGEST = 4
NESTED_LISTS = r"""
root ::= "[" gap (item ("," gap item)*)? "]" gap | "<" word ">"
item ::= root | word | ([0-9] | [1-9] [0-9]+) gap
word ::= "'" ([^'\\] | "\\" .)* "'" gap
gap  ::= | " " | "\n" [ ]{0,8}
"""


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= stem "ed"\nstem ::= [a-z]+', ["walked", "eded"], ["ed", "walk"]),
        ('root ::= stem "ed" | "(" root ")"\nstem ::= [a-z]+', ["(walked)"], ["(ed)"]),
        (r'root ::= [\u0430-\u044f]+ "caf\u00e9\U0001F600\x41"', ["даcafé😀A"], ["acafé😀A"]),
        (r'root ::= "\t\r\n\\\"\[\]/" [\]\-^/[]', ['\t\r\n\\"[]/]', '\t\r\n\\"[]/-'], ["a"]),
        (r"root ::= [^\x00-\x1f\ud800-\udfff] [a-] [-b] .", ["é--\n", "😀ab😀"], ["\n--a"]),
        (
            'root ::= start A-1 a_1 9\nstart ::= "s"\nA-1 ::= "A"\na_1 ::= "a"\n9 ::= ""',
            ["sAa"],
            [],
        ),
        ('# one\r\nroot ::= ( # two\r\n "#" |\r\n [#x] "y" ) # three', ["#", "#y"], ["x"]),
        ('root ::=\n  "a"\n  | "b"\n    "c"\n', ["a", "bc"], ["b"]),
        ('root ::= "ab"{2} "c"{ 1 , 2 } "d"{1,} "e"{0}', ["ababccddd"], ["abcd", "ababcde"]),
        ('root ::= "a" root "b" |', ["", "aabb"], ["aab"]),
        ('root ::= "a"\nroot ::= "b"', ["b"], ["a"]),
        ('root ::= <think> !</think>* </think> "x"', ["<think>a<think></think>x"], ["<think>x"]),
        ("root ::= <[81]> <[82,84-85]>", ["ab", "ae"], ["ac"]),
        ('start: "Lark"', ["Lark"], ["a"]),
        (NESTED_LISTS, ["[ 1, ['a\\'', []]\n ]"], ["[1,]", "[1  ]"]),
    ],
)
def test_a_grammar_has_its_language(follower, grammar, good, bad):
    matcher = follower.start("ebnf", grammar)
    if "<[" in grammar:
        assert {follower.random_reply(matcher, seed) for seed in range(20)} == {"ab", "ad", "ae"}
    else:
        assert [text for text in good + bad if follower.matches(matcher, text)] == good


def test_any_token_but_one_is_not_the_end(follower):
    assert EOS not in follower.allowed(follower.start("ebnf", "root ::= !</think>* </think>"))


@pytest.mark.parametrize(
    ("grammar", "problem"),
    [
        ('main ::= "a"', "'root' is not defined"),
        ("root ::= other", "'other' is not defined"),
        ('\nroot ::= "a', "in line 2"),
        ('root ::= ("a"', "not closed"),
        ('root ::= "a")', "expected a rule's name"),
        (r"root ::= [\d]", "not an escape"),
        ("root ::= *", "nothing before it"),
        ("root ::= <nothing>", "not one of the model's added tokens"),
    ],
)
def test_a_fault_is_named(follower, grammar, problem):
    with pytest.raises(ValueError, match=problem):
        follower.compile("ebnf", grammar)


def test_a_grammar_like_that_of_json_is_read_in_whole_lexemes():
    assert "PART_" in gbnf_to_lark(NESTED_LISTS, {})


def concatenated(left, right):
    return {a + b for a in left for b in right if len(a + b) <= LONGEST}


def random_expression(choose, names, depth):
    """Its text, and a function from the rules' languages to its own."""
    kind = choose.randrange(6 if depth else 3)
    if kind == 0:
        text = "".join(choose.choices("abcd", k=choose.randrange(3)))
        return f'"{text}"', lambda _: {text}
    if kind == 1:
        letters = choose.sample("abcd", choose.randint(1, 2))
        return f"[{''.join(letters)}]", lambda _: set(letters)
    if kind == 2:
        name = choose.choice(names)
        return name, lambda rules: rules[name]
    (x, left), (y, right) = (random_expression(choose, names, depth - 1) for _ in range(2))
    if kind == 3:
        return f"({x} {y})", lambda rules: concatenated(left(rules), right(rules))
    if kind == 4:
        return f"({x} | {y})", lambda rules: left(rules) | right(rules)
    sign, least, most = choose.choice([("*", 0, 4), ("+", 1, 4), ("?", 0, 1), ("{2}", 2, 2)])

    def repeated(rules):
        powers = itertools.accumulate([left(rules)] * most, concatenated, initial={""})
        return set().union(*list(powers)[least:])

    return f"({x}){sign}", repeated


def language_of(follower, matcher, prefix=""):
    found = {prefix} if EOS in follower.allowed(matcher) else set()
    for letter in "abcd" if len(prefix) < LONGEST else "":
        if (longer := matcher.copy()).consume_text(letter):
            found |= language_of(follower, longer, prefix + letter)
    return found


def check_random_grammar(follower, seed):
    choose, names = random.Random(seed), ["root", "one", "two"]
    rules = {name: random_expression(choose, names, 2) for name in names[1:]}
    rules["root"] = random_expression(choose, names, 3)
    grammar = "\n".join(f'{name} ::= {text} | "d"' for name, (text, _) in rules.items())
    languages, before = {name: set() for name in names}, None
    while languages != before:
        before = languages
        languages = {name: language(before) | {"d"} for name, (_, language) in rules.items()}
    assert language_of(follower, follower.start("ebnf", grammar)) == languages["root"], grammar
    return grammar


def test_random_grammars_are_context_free_over_characters(follower):
    for seed in range(40):
        check_random_grammar(follower, seed)
