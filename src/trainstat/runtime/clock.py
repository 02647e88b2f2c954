"""The clocks behind every exported time, in one place so that tests can replace them."""

from time import perf_counter as monotonic
from time import time as wall

__all__ = ["monotonic", "wall"]
