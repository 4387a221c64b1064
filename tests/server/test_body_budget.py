import pytest

from treadle.errors import UnavailableError
from treadle.server.body_budget import BodyBudget

MIB = 2**20


@pytest.fixture(autouse=True)
def free_memory(monkeypatch):
    monkeypatch.setattr("treadle.server.body_budget.available_memory", lambda: 320 * MIB)


@pytest.mark.parametrize(("workers", "room"), [(1, 10 * MIB), (2, 5 * MIB)])
def test_bodies_share_the_free_memory(workers, room):
    budget = BodyBudget(workers)
    with budget.claim() as first, budget.claim() as second:
        first(room - MIB)
        second(MIB)
        with pytest.raises(UnavailableError):
            second(2 * MIB)
        first(16 * MIB)  # it is alone now


def test_small_bodies_pass_beside_a_large_one_whose_end_frees_the_budget():
    budget = BodyBudget(1)
    with budget.claim() as large, budget.claim() as small, budget.claim() as late:
        large(16 * MIB)
        small(200_000)
        with pytest.raises(UnavailableError):
            late(300_000)
    with budget.claim() as large:
        large(16 * MIB)
