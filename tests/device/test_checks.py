import pytest

from tests.device import checks


@pytest.mark.optional
@pytest.mark.parametrize(("check", "allocator"), checks.CHECKS)
def test_a_single_process(device, on_device, check, allocator):
    if allocator and device == "simulator":
        pytest.skip("the simulator has no allocator")
    assert checks.passes(check, allocator, on_device)
