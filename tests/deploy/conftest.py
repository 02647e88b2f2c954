import pytest

from tests.deploy.history import History


@pytest.fixture
def history(tmp_path):
    """An empty hour."""
    return History(tmp_path)
