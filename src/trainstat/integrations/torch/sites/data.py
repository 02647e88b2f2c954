"""Drawing batches from a DataLoader, or from what Accelerate made of one."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from trainstat.integrations.torch.dynamo import skip_frame
from trainstat.integrations.torch.patching import EXHAUSTED, RAISED, Args, Kwargs, Probe
from trainstat.integrations.torch.probes import declare, monitors, thread
from trainstat.runtime import clock
from trainstat.tracking.batch_size import BatchSize
from trainstat.tracking.timeline import COMPILE, DATA

_ATTRIBUTE = "_trainstat_epoch"


class Epoch:
    """Kept on an iterator, so that the monitors learn when a loop drops it."""

    def __init__(self, loader: object, set_up: float) -> None:
        self.loader, self.size, self.set_up = id(loader), BatchSize.of_loader(loader), set_up
        self.made = clock.monotonic()
        self.feeds: dict[object, Any] = {}  # by monitor

    def end(self, *, whole: bool) -> None:
        feeds, self.feeds = self.feeds, {}
        for monitor, feed in feeds.items():
            if monitor in monitors:
                feed.ended(whole)

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.feeds and not exiting():  # by then, our modules may have been emptied
            self.end(whole=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a saved iterator must load without trainstat


def waiting(args: Args, kwargs: Kwargs, epoch: Epoch | None = None) -> Any:
    inside = thread.inside
    if inside in (DATA, COMPILE):
        return None
    drawing = []
    for monitor in monitors:
        if monitor.batch_requested(epoch):
            drawing.append(monitor)
    thread.inside = DATA
    return inside, drawing, epoch, args, clock.monotonic()


def waited(token: Any, batch: object) -> None:
    thread.inside, drawing, epoch, _, _ = token
    for monitor in drawing:
        if monitor in monitors:
            monitor.batch_arrived(None if batch is RAISED or batch is EXHAUSTED else epoch, batch)
    if epoch and batch is EXHAUSTED:
        epoch.end(whole=True)


def _drawing(args: Args, kwargs: Kwargs) -> Any:
    attributes = args[0].__dict__
    if not (epoch := attributes.get(_ATTRIBUTE)):  # a subclass of DataLoader made this iterator
        epoch = attributes[_ATTRIBUTE] = Epoch(None, 0.0)
    return waiting(args, kwargs, epoch)


@declare("DataLoaders", "torch.utils.data.dataloader")
def _loaders(probe: Probe, module: Any) -> None:
    def made(token: Any, iterator: Any) -> None:
        waited(token, RAISED)
        *_, (loader,), began = token
        if iterator is not RAISED:  # with persistent workers, it is the same one every epoch
            setattr(iterator, _ATTRIBUTE, Epoch(loader, clock.monotonic() - began))

    probe.wrap(module, "DataLoader.__iter__", waiting, made)
    probe.wrap(module, "_BaseDataLoaderIter.__next__", _drawing, waited)


@declare("Accelerate's loaders", "accelerate.data_loader")
def _accelerate(probe: Probe, module: Any) -> None:
    """They stay one batch ahead of the loop, so what counts is what they hand on."""

    class Batches:
        def __init__(self, loader: object, source: Iterator[Any]) -> None:
            self._source = source
            setattr(self, _ATTRIBUTE, Epoch(getattr(loader, "base_dataloader", loader), 0.0))

        def __iter__(self) -> Iterator[Any]:
            return self

        def __getattr__(self, attribute: str) -> Any:
            return getattr(vars(self).get("_source"), attribute)

        __next__ = probe.wrapper(skip_frame(lambda self: next(self._source)), _drawing, waited)

    def following(original: Any) -> Any:
        @functools.wraps(original)
        def batches(self: object) -> Any:
            return Batches(self, original(self)) if probe.on else original(self)

        return batches

    for kind in (module.DataLoaderShard, module.DataLoaderDispatcher, module.SkipDataLoader):
        probe.replace(kind, "__iter__", following(kind.__iter__))
