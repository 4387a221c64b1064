"""The order of late masks."""

from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from threading import Event

from treadle.grammar.process import _FairQueue, _Grammar


def test_the_jobs_of_an_untimed_grammar_do_not_all_go_first():
    queue, many, other = _FairQueue(), _Grammar(Future()), _Grammar(Future())
    gate, order = Event(), SimpleQueue()
    queue.put(many, gate.wait)
    for name, grammar in [("many", many)] * 50 + [("other", other)]:
        queue.put(grammar, partial(order.put, name))
    gate.set()
    assert "other" in [order.get(timeout=10) for _ in range(3)]
