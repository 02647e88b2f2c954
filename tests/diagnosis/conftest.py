import pytest

from tests.diagnosis.made_up import MadeUp


@pytest.fixture
def run(clock):
    """Three ranks that have trained well for 20 s."""
    made_up = MadeUp(clock)
    made_up.train(20)
    return made_up
