"""A grammar's check and its matcher in the test's own process, which is quick enough for many."""

import json
import random

import msgspec
import numpy as np

from treadle.grammar.check import check
from treadle.grammar.matcher import Matcher
from treadle.grammar.process import _load_vocabulary
from treadle.grammar.protocol import Setup
from treadle.messages import Grammar
from treadle.text.tokenizer import Tokenizer

EOS = 2


class Follower:
    def __init__(self, folder):
        self.tokenizer = Tokenizer(folder)
        self.size = self.tokenizer.backend.get_vocab_size()
        self.vocabulary = _load_vocabulary(Setup(str(folder), self.size, [EOS]))
        self._closers = [self.tokenizer.encode(text)[0] for text in '"]},'] + [EOS]

    def compile(self, kind, text, frame="", prefill=""):
        text = text if isinstance(text, str) else json.dumps(text)
        job = {"kind": kind, "text": text, "frame": frame, "prefill": prefill}
        verdict = check(
            job | {"vocab_size": self.size, "added_tokens": self.tokenizer.added_tokens}
        )
        if "problem" in verdict:
            raise ValueError(f"{verdict['part']}: {verdict['problem']}")
        return msgspec.convert(verdict, Grammar)

    def start(self, *args, **options):
        grammar = self.compile(*args, **options)
        matcher = Matcher(self.vocabulary, grammar)
        matcher.consume_text(grammar.prefill)
        return matcher

    def allowed(self, matcher):
        mask = np.frombuffer(matcher.mask(), np.uint8)
        assert not matcher.error
        return np.flatnonzero(np.unpackbits(mask, bitorder="little"))

    def matches(self, matcher, text):
        matcher = matcher.copy()
        return matcher.consume_text(text) == len(text) and EOS in self.allowed(matcher)

    def random_reply(self, matcher, seed):
        """What a client would see. Tokens that close something are favoured."""
        choose, ids, matcher = random.Random(seed), [], matcher.copy()
        while not matcher.is_finished:
            assert len(ids) < 2000, self.tokenizer.decode(ids)
            allowed = self.allowed(matcher)
            closing = [token for token in self._closers if token in allowed]
            short = allowed[allowed < 260]
            pool = (
                closing if closing and choose.random() < 0.3 else short if len(short) else allowed
            )
            ids.append(int(choose.choice(pool if choose.random() < 0.8 else allowed)))
            matcher.consume(ids[-1])
        assert not matcher.error
        return self.tokenizer.decode(ids, skip_special_tokens=True)
