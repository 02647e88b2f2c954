"""CUDA graphs (aten/src/ATen/cuda/CUDAGraph.cpp). A replay runs all captured streams as one."""

import threading

import torch

from . import rules, timeline
from .rules import process, thread


class Capture:
    def __init__(self, mode):
        self.nodes, self.is_spoilt = [], False
        self.append = self.nodes.append  # takes a function of the stream that replays
        self._mode, self._thread = mode, threading.get_ident()

    def forbids_this_thread(self):
        is_own = self._thread == threading.get_ident()
        return self._mode == "global" or (self._mode == "thread_local" and is_own)


class GraphBase:
    def __new__(cls, keep_graph=False):
        return object.__new__(cls)

    def capture_begin(self, pool=None, capture_error_mode="global"):
        rules.call()
        if thread.stream is rules.DEFAULT_STREAM:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self._capture = process.capture = thread.stream.capture = Capture(capture_error_mode)

    def capture_end(self):
        process.capture = None
        for queue in timeline.queues:
            queue.capture = None
        if self._capture.is_spoilt:
            raise RuntimeError("CUDA error: operation failed due to an error during capture")

    def replay(self):
        rules.call()
        with torch.no_grad():
            for node in self._capture.nodes:
                node(thread.stream)

    def reset(self):
        self._capture = None

    def pool(self):
        return 0, id(self)


def install():
    torch.cuda.CUDAGraph.__bases__ = (GraphBase,)
    # THCPModule_isCurrentStreamCapturing_wrap makes no context, and sees only this thread's stream.
    for module in (torch._C, torch.cuda.graphs):
        module._cuda_isCurrentStreamCapturing = lambda: bool(thread.stream.capture)
