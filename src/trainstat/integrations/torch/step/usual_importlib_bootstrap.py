"""The short way through a loader and a backward pass, for a step that is like the one before.

After a step's arithmetic the caches are cold, and each object that a wrapper touches costs about a
microsecond. So these touch few, and leave all else to `closely` and `finish`. `calls.py` and
`optimizer.py` do the same. For this file's name, see `patching/like_importlib_bootstrap.py`.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from trainstat.fold.events import Asked, Backward, BackwardEnded, Got
from trainstat.integrations.torch.patching.dynamo import skip_frame
from trainstat.integrations.torch.patching.private import dispatch_modes, in_jit_trace
from trainstat.integrations.torch.patching.probe import EXHAUSTED, RAISED, After
from trainstat.model.phases import BACKWARD, DATA
from trainstat.runtime import clock, lulls, process, words
from trainstat.runtime.lulls import waiting
from trainstat.tracking.threads import MAX_EVENTS, local

ITERATION = "_trainstat_epoch"  # the attribute in which an iterator keeps its own
_DATA, _BACKWARD = words.slot(DATA), words.slot(BACKWARD)


def drawing(original: Any, closely: Any, finish: After) -> Callable[..., Any]:
    @functools.wraps(original)
    def draw(self: Any) -> Any:
        if is_dynamo_compiling():
            return original(self)
        thread, iteration = local.thread, getattr(self, ITERATION, None)
        if thread.slot or not (thread.is_usual and iteration and iteration.is_usual):
            return original(self) if thread.inside == DATA else closely(self)
        log, epoch = thread.log, iteration.epoch
        try:
            thread.inside, thread.slot = DATA, _DATA
            thread.word[_DATA] = now = clock.monotonic()
            asked = Asked(now, thread.serial, epoch)
            if mark := thread.mark:
                mark(asked)
            log.append(asked)
            batch = original(self)
            first: Any = batch[0] if type(batch) is list and batch else None
            is_plain = type(first) is Tensor and not (thread.open or first.is_nested)
            if is_plain and (shape := first.shape) and len(log) < MAX_EVENTS:
                thread.word[0] = now = clock.monotonic()
                log.append(Got(now, thread.serial, epoch, shape[0]))
                thread.inside, thread.slot = None, 0
                return batch
        except BaseException as error:
            has_run_out = isinstance(error, StopIteration)
            finish((thread, None, iteration), EXHAUSTED if has_run_out else RAISED)
            raise
        finish((thread, None, iteration), batch)
        return batch

    return skip_frame(draw)


def differentiating(original: Any, closely: Any, finish: After) -> Callable[..., Any]:
    @functools.wraps(original)
    def run(roots: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(roots, *args, **kwargs)
        thread = local.thread
        loss: object = None
        try:
            if (
                (thread.is_usual and thread.has_stepped and thread.loss_is_root and not thread.slot)
                and (kwargs["accumulate_grad"] and len(roots) == 1 and thread.key in thread.flops)
                and (type(root := roots[0]) is Tensor and root.is_cpu and not root.ndim)
                and not (thread.mark or dispatch_modes() or in_jit_trace())
            ):
                loss = root.tolist()  # a float, at a third of the cost of `item`
        except Exception as error:  # noqa: BLE001 (a close look will say what is wrong)
            process.raise_if_from_signal_handler(error)
        if type(loss) is not float:
            return closely(roots, *args, **kwargs)
        log = thread.log
        try:
            thread.inside, thread.slot = BACKWARD, _BACKWARD
            thread.has_stepped, thread.trained = False, None
            flops, thread.key = thread.flops[thread.key], 0
            thread.word[_BACKWARD] = now = clock.monotonic()
            log.append(Backward(now, thread.serial, loss))
            if waiting:
                lulls.begin()
            result = original(roots, *args, **kwargs)
            now = clock.monotonic()
            if now < thread.next_poll and not thread.open and len(log) < MAX_EVENTS:
                thread.word[0] = now
                log.append(BackwardEnded(now, thread.serial, flops))
                thread.inside, thread.slot = None, 0
                return result
        except BaseException:
            finish((thread, None, None, True, None), RAISED)
            raise
        finish((thread, None, None, True, flops), result)
        return result

    return skip_frame(run)
