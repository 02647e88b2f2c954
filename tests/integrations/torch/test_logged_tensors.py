import weakref

import pytest
import torch

import trainstat
from tests.support.scrape import collect


def test_a_logged_tensor_keeps_no_graph_alive():
    activations = torch.ones(3, requires_grad=True) * 2
    loss = activations.square().sum()
    trainstat.log({"loss": loss, "half": torch.ones(1, 1, dtype=torch.bfloat16)})
    references = weakref.ref(loss), weakref.ref(activations)
    del loss, activations
    assert [reference() for reference in references] == [None, None]
    assert collect().by("key", "training_scalar") == {"loss": 12, "half": 1}


@pytest.mark.parametrize("tensor", [torch.ones(2), torch.ones(1, device="meta")], ids=str)
def test_a_tensor_that_cannot_be_read_costs_one_warning(tensor, warnings):
    trainstat.log({"odd": tensor})
    assert ["'odd'" in warning for warning in warnings()] == [True]
