"""What a thread may ask of CUDA, and a count of synchronisations and of what it may not."""

import mmap
import os
import sys
import threading
import traceback
from collections import Counter

from . import timeline

DEVICE = int(os.environ.get("LOCAL_RANK", 0))  # the job's
DEFAULT_STREAM = timeline.Queue()
synchronisations = Counter()  # by the caller's file and line
violations = Counter()
stacks = {}  # of the first violation of each kind
in_child = mmap.mmap(-1, 16384)  # the stack of a violation in a forked child
_HERE = os.path.dirname(__file__)


class _Thread(threading.local):
    """The current device and stream are a thread's own (c10/cuda/CUDAStream.cpp)."""

    device, stream = 0, DEFAULT_STREAM


class process:
    has_device = False  # the job has chosen its device, or put a tensor there
    is_bad_fork = False
    capture = None
    sync_debug_mode = 0


thread = _Thread()


def violate(kind):
    stack = "".join(traceback.format_stack(limit=25)[:-1])
    if process.is_bad_fork:
        in_child[:] = stack.encode()[-len(in_child) :].ljust(len(in_child))
    violations[kind] += 1
    stacks.setdefault(kind, stack)


def call(device=None):
    """A call that needs a context, on this device or else on the thread's current one."""
    if process.is_bad_fork:
        violate("a call in a forked child")
        raise RuntimeError("CUDA error: initialization error")
    if not process.has_device:
        violate("a call before the job chose its device")
    elif (thread.device if device is None else device) != DEVICE:
        violate("a call on another device")


def unsafe_call(queue=None):
    """One that spoils a capture: see `cudaStreamCaptureMode` in CUDAGraph::capture_begin."""
    call()
    capture = process.capture
    if capture and (capture.forbids_this_thread() or (queue and queue.capture)):
        violate("an unsafe call during a capture")
        capture.is_spoilt = True
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


def synchronise(*operations, queue=None):
    """Block the host until these operations are done, and all that is in this stream."""
    unsafe_call(queue)
    if process.sync_debug_mode == 2:  # c10/cuda/CUDAFunctions.cpp, warn_or_error_on_sync
        raise RuntimeError("called a synchronizing CUDA operation")
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_HERE):
        frame = frame.f_back
    synchronisations[f"{frame.f_code.co_filename}:{frame.f_lineno}"] += 1
    for operation in (*operations, queue and queue.last):
        timeline.wait(operation)
