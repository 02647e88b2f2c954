"""Drawing batches from a DataLoader, or from what Accelerate made of one."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from trainstat.fold.events import Asked, Closed, Epoch, Got, Samples
from trainstat.integrations.torch.patching.dynamo import skip_frame
from trainstat.integrations.torch.patching.probe import EXHAUSTED, RAISED, Args, Kwargs, Probe
from trainstat.integrations.torch.patching.probes import channels, declare, record
from trainstat.integrations.torch.step import optimizer
from trainstat.integrations.torch.step.usual_importlib_bootstrap import ITERATION, drawing
from trainstat.model.phases import COMPILE, DATA
from trainstat.runtime import clock, process
from trainstat.tracking.batch_size import BatchSize
from trainstat.tracking.threads import local, serial_of, serials


class _Iteration:
    """Kept on an iterator, so that the log learns when a loop drops it."""

    __slots__ = ("epoch", "is_open", "is_usual", "size")

    def __init__(self, loader: object, set_up: float = 0.0) -> None:
        self.is_open = self.is_usual = False
        self.size = BatchSize.of_loader(loader)
        facts = clock.monotonic(), set_up, serial_of(loader)
        workers = getattr(loader, "num_workers", None)
        workers = workers if type(workers) is int else None
        self.epoch = Epoch(next(serials), *facts, unbatched=self.size.unbatched, workers=workers)

    def close(self, *, whole: bool) -> None:
        if self.is_open:
            self.is_open = self.is_usual = False
            record(Closed(clock.monotonic(), 0, self.epoch, whole))

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not exiting():  # by then, our modules may have been emptied
            self.close(whole=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a saved iterator must load without trainstat


def waiting(args: Args, kwargs: Kwargs) -> Any:
    """For time in `data` that gives no batch of a known epoch."""
    thread = local.thread
    if (inside := thread.inside) in (DATA, COMPILE):
        return None
    thread.enter(DATA, channels)
    thread.inside = DATA
    return thread, inside, args[0], clock.monotonic()


def waited(token: Any, result: object) -> None:
    thread, thread.inside, _, _ = token
    thread.leave(DATA, channels, failed=result is RAISED)


def _asked(args: Args, kwargs: Kwargs) -> Any:
    thread, attributes = local.thread, args[0].__dict__
    if (inside := thread.inside) in (DATA, COMPILE):
        return None
    if thread.stepping:
        optimizer.forget_raised(thread)
    if not (iteration := attributes.get(ITERATION)):  # a subclass of DataLoader made the iterator
        iteration = attributes[ITERATION] = _Iteration(None)
    thread.begin(DATA, Asked(clock.monotonic(), thread.serial, iteration.epoch), channels)
    thread.inside, iteration.is_open = DATA, True
    return thread, inside, iteration


def _got(token: Any, batch: Any) -> None:
    thread, thread.inside, iteration = token
    if batch is RAISED or batch is EXHAUSTED:
        thread.leave(DATA, channels, failed=True)
        if batch is EXHAUSTED:
            iteration.close(whole=True)
        return
    try:
        samples: Samples = iteration.size.count(batch)
        iteration.is_usual = bool(iteration.size.stacked)
    except Exception as error:  # noqa: BLE001 (the user's batch class)
        process.raise_if_from_signal_handler(error)
        samples = str(error)
    thread.end(Got(clock.monotonic(), thread.serial, iteration.epoch, samples), channels)


@declare("DataLoaders", "torch.utils.data.dataloader")
def _loaders(probe: Probe, module: Any) -> None:
    def made(token: Any, iterator: Any) -> None:
        waited(token, iterator)
        *_, loader, began = token
        if iterator is not RAISED:  # with persistent workers, it is the same one every epoch
            setattr(iterator, ITERATION, _Iteration(loader, clock.monotonic() - began))

    probe.wrap(module, "DataLoader.__iter__", waiting, made)
    original = (kind := module._BaseDataLoaderIter).__next__
    closely = probe.wrapper(original, _asked, _got)
    probe.replace(kind, "__next__", drawing(original, closely, probe.guarded(_got)))


@declare("Accelerate's loaders", "accelerate.data_loader")
def _accelerate(probe: Probe, module: Any) -> None:
    """They stay one batch ahead of the loop, so what counts is what they hand on."""

    class Batches:
        def __init__(self, loader: object, source: Iterator[Any]) -> None:
            self._source = source
            setattr(self, ITERATION, _Iteration(getattr(loader, "base_dataloader", loader)))

        def __iter__(self) -> Iterator[Any]:
            return self

        def __getattr__(self, attribute: str) -> Any:
            return getattr(vars(self).get("_source"), attribute)

        __next__ = probe.wrapper(skip_frame(lambda self: next(self._source)), _asked, _got)

    def following(original: Any) -> Any:
        @functools.wraps(original)
        def batches(self: object) -> Any:
            return Batches(self, original(self)) if probe.on else original(self)

        return batches

    for kind in (module.DataLoaderShard, module.DataLoaderDispatcher, module.SkipDataLoader):
        probe.replace(kind, "__iter__", following(kind.__iter__))
