"""Python's cycle collector, and the tensors that it frees."""
