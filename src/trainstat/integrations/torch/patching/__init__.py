"""Wrapping a framework's functions so that neither the job nor `torch.compile` can tell."""
