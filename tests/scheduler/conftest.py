import pytest

from tests.scheduler.rig import Rig


@pytest.fixture
def make_rig():
    rigs = []

    def make(*args, **flags):
        rigs.append(Rig(*args, **flags))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.close()


@pytest.fixture
def rig(make_rig):
    return make_rig()
