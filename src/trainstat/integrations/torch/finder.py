"""Tells training from evaluation in a loop that nobody has marked, and counts its steps.

A loader's batches are training data if a backward pass follows them, and evaluation data if only
forward passes do. Until one of the two has happened they wait, uncounted.
"""

from typing import Any

from trainstat.integrations.torch.evaluation import Evaluation
from trainstat.integrations.torch.feed import EVAL, TRAIN, Feed
from trainstat.integrations.torch.forward import ForwardTimes
from trainstat.integrations.torch.loaderless import Loaderless, is_model
from trainstat.integrations.torch.patching import Args, Kwargs
from trainstat.integrations.torch.updates import Updates
from trainstat.runtime import clock, process
from trainstat.store.store import Store
from trainstat.tracking.batch_size import BatchSize
from trainstat.tracking.stopwatch import Stopwatch
from trainstat.tracking.timeline import EVALUATION, RUNS_LOOP, Timeline

_MAX_REMEMBERED = 64  # loaders, and modules


class LoopFinder:
    """Finds the evaluation phase and the optimiser steps, and with `automatic` the loops too."""

    def __init__(self, store: Store, forward_times: ForwardTimes) -> None:
        self.automatic = self.paused = False
        self.name: str | None = None  # the first one given to `instrument`
        self._store, self._forward_times = store, forward_times
        self._timeline, self.faults = store.part(Timeline), store.faults
        self.evaluation = Evaluation(self._timeline)
        self._updates, self._loaderless = Updates(store), Loaderless(store)
        self._latest: Feed | None = None  # the last to give a batch, until a backward pass
        self._waiting: list[Feed] = []  # those with uncounted batches
        # By role: the feed whose batches are the steps. Any others add their samples to those.
        self._leads: dict[str, Feed] = {}
        self._stopwatches: dict[str, Stopwatch] = {}
        self._users_roles: set[str] = set()  # those whose loops the program measures itself
        self._counted_roles: set[str] = set()
        self._training_loaders: set[int] = set()
        self._modes: dict[int, bool] = {}  # each trained module's `training` at the time
        self._unused = 0  # training batches that no backward pass has followed yet
        self._in_step = False

    def found_feed(self, loader: int, made: float, set_up: float) -> Feed:
        return Feed(self, loader, made, set_up, tracked=False)

    def tracked_feed(self, loader: int, began: float) -> Feed | None:
        if not self._timeline.claim(RUNS_LOOP):  # it fetches ahead for the training loop
            self._leave_to_user(TRAIN)
        elif self.paused:
            self.user_stepped()
        else:
            set_up = clock.monotonic() - began
            return Feed(self, loader, began, set_up, tracked=True)
        return None

    def may_count(self, role: str) -> bool:
        """Whether to count this loop on the program's behalf. A caller that hears True does."""
        if self._counts_role(role):
            self._counted_roles.add(role)
        return self._counts_role(role)

    def pause(self, paused: bool) -> None:
        """While a framework runs the loop."""
        self.evaluation.end()
        self.paused = paused
        self._updates.overruled |= paused

    def stop_counting(self) -> None:
        self.automatic = False
        self._stopwatches.clear()

    def user_stepped(self) -> None:
        evaluates = self._timeline.phase == EVALUATION or self.evaluation.paused
        self._leave_to_user(EVAL if evaluates else TRAIN)
        self._updates.new_step()

    def samples_in(self, batch: object, size: BatchSize) -> int | str | None:
        """A number, or the reason that there is none."""
        try:
            return size.count(batch) if self.automatic else None
        except Exception as error:  # noqa: BLE001 (the user's batch class)
            process.raise_if_from_signal_handler(error)
            return str(error)

    def requested(self, feed: Feed) -> None:
        if feed.peeked:
            self._take_up_again(feed)
        if not feed.drawn:
            feed.mark = self._timeline.mark()
        if feed.role is None and feed.evaluated:
            self._assign(feed, EVAL)
        elif (
            feed.role == EVAL
            and self._updates.count == feed.updates + 1
            and TRAIN not in self._leads
        ):
            self._end_epoch(feed)  # it only began with a warm-up
            self._assign(feed, TRAIN)
        if feed.role == EVAL:
            self.evaluation.begin()
        elif feed.role == TRAIN or not feed.drawn:
            if self._waiting or not feed.drawn or len(self._leads) > 1:
                self._settle_ended(training_goes_on=feed.role == TRAIN)
            self.evaluation.end()
        role = feed.role or ""
        if self._leads.get(role) is feed and role in self._stopwatches:
            self._stopwatches[role].end_step(feed.asked)

    def fetched(self, feed: Feed) -> None:
        if feed not in self._waiting:
            self._waiting.append(feed)
            del self._waiting[:-_MAX_REMEMBERED]
        self._latest, feed.updates = feed, self._updates.count
        self._in_step |= feed.role != EVAL

    def ended(self, feed: Feed) -> None:
        if feed.role is None and feed.evaluated and (feed.whole or feed.drawn > 1):
            self._assign(feed, EVAL)
        if feed.whole:
            self._count(feed)  # a loop that fetches ahead has not used these yet
        if feed in self._waiting and (feed.role or (feed.whole and not feed.used)):
            self._waiting.remove(feed)  # drawn for a `break`, or for something else than a model
        self._end_epoch(feed)

    def forward(self, module: Any, trains: bool, args: Args, kwargs: Kwargs) -> bool:
        """Return whether this pass is an evaluation by itself, with no loader to end it."""
        mode, latest = self._modes.get(id(module)), self._latest
        named = self.name is not None and self._forward_times.find(module) is not None
        switched = not module.training and (mode or (named and mode is None))  # by `.eval()`
        fresh = latest is not None and latest in self._waiting
        if latest and fresh and latest.role is None:
            latest.used = True
            latest.evaluated |= not trains or switched
            if switched and not trains and latest.loader not in self._training_loaders:
                self._assign(latest, EVAL)
        for feed in self._waiting[:]:
            self._count(feed)
        if latest and fresh and latest.role == EVAL:
            self.evaluation.begin()
            return bool(latest.over)
        if self.evaluation.open and (switched or not trains):
            return False
        if trains:
            self._train(module, args, kwargs)
            return False
        # Within a step it is a teacher or a generator. With no loader, steps have no known start.
        between_steps = not self._in_step and (
            named or (mode is not None and self._training_loaders)
        )
        if switched or between_steps:
            self.evaluation.begin()
        return bool(switched or between_steps)

    def evaluated(self) -> None:
        self._end_dropped_epochs()
        self.evaluation.pause()

    def backward(self, loss: Any) -> None:
        self._take_as_training()
        if self._unused:
            self._updates.new_step()
        if self.automatic and loss is not None:
            self._updates.loss(loss)

    def backward_ended(self, *, within_optimizer: bool) -> None:
        if self._unused:
            self._unused -= 1
        elif self._lacks_loader() and self._loaderless.backward(within_optimizer=within_optimizer):
            self._counted_roles.add(TRAIN)
            self._updates.new_step()

    def updated(self, optimizer: Any) -> None:
        if self._waiting:  # the gradients came from `torch.autograd.grad`
            self._take_as_training()
        if (lead := self._leads.get(TRAIN)) and lead.over:
            self._end_epoch(lead)
        first = self._updates.stepped(
            optimizer, self.name or (TRAIN if self.automatic else "default")
        )
        if self._counts_role(TRAIN) and self._loaderless.updated(optimizer, first=first):
            self._counted_roles.add(TRAIN)
            self._updates.new_step()
        if first and self.automatic:
            self._updates.rate(optimizer)

    def clipped(self, norm: Any) -> None:
        if self.automatic:
            self._updates.log("grad_norm", norm)

    def _train(self, module: Any, args: Args, kwargs: Kwargs) -> None:
        self.evaluation.end()
        self._in_step = True
        if id(module) not in self._modes and len(self._modes) >= _MAX_REMEMBERED:
            self._modes.popitem()  # the newest, such as a loss module that each step makes anew
        self._modes[id(module)] = module.training
        if not self._unused and self._lacks_loader():
            self._loaderless.forward(module, args, kwargs)
        if self.automatic and self._forward_times.is_empty() and is_model(module):
            self._forward_times.watch(module, TRAIN)

    def _take_as_training(self) -> None:
        self.evaluation.end()
        self._latest, self._in_step = None, False
        feeds = sorted(self._waiting, key=lambda feed: not feed.tracked) if self._waiting else []
        for feed in feeds:
            has_trained = feed.loader in self._training_loaders
            if feed.role is None and feed.was_a_peek(feeds, has_trained=has_trained):
                feed.peeked = True
                self._waiting.remove(feed)
            elif feed.role is None:
                self._assign(feed, TRAIN)
            self._count(feed)

    def _take_up_again(self, feed: Feed) -> None:
        """If that is in the very next step, it was no peek but the first of two loaders."""
        feed.peeked = False
        if self._updates.count <= feed.updates + 1 and feed.loader not in self._training_loaders:
            self._waiting.append(feed)
            self._assign(feed, TRAIN)
        else:
            feed.waiting, feed.drawn, feed.began = [], 0, feed.asked
            feed.used = feed.evaluated = False

    def _settle_ended(self, *, training_goes_on: bool) -> None:
        """Decide on the loaders that are over, with no backward pass since."""
        self._end_dropped_epochs()
        for feed in [feed for feed in self._waiting if feed.over and feed.role is None]:
            if feed.used and (feed.whole or feed.drawn > 1):
                self._assign(feed, EVAL)
                self._end_epoch(feed)
            elif training_goes_on:
                self._waiting.remove(feed)

    def _assign(self, feed: Feed, role: str) -> None:
        feed.role = role
        if feed.tracked:
            self._leave_to_user(role)
        if role == EVAL:
            self._in_step = False
            self.evaluation.begin((feed.mark, feed.began))
        else:
            if len(self._training_loaders) >= _MAX_REMEMBERED:
                self._training_loaders.clear()
            self._training_loaders.add(feed.loader)
        self._count(feed)

    def _count(self, feed: Feed) -> None:
        role = feed.role
        if role is None or feed not in self._waiting:
            return
        self._waiting.remove(feed)
        batches, feed.waiting = feed.waiting, []
        if role not in self._leads:
            self._leads[role] = feed
            if role == TRAIN:
                self._unused = 0
                self._loaderless.stop()
            if self.may_count(role):
                self._stopwatches[role] = Stopwatch(self._store, role, batches[0][1])
        leads, stopwatch = self._leads[role] is feed, self._stopwatches.get(role)
        if leads and role == TRAIN:
            self._unused += len(batches)
            self._updates.new_batch()
        for size, asked, waited in batches:
            samples = None if isinstance(size, str) else size
            if stopwatch and samples is None and self._training_loaders:
                self._store.faults.warn(
                    f"cannot count the samples in a batch of the {role} loop: {size}. "
                    "trainstat.track(loader, samples=...) would",
                    key=("found samples", role),
                )
            if stopwatch and leads:
                stopwatch.end_step(asked)
                stopwatch.batch(samples, None, waited)
            elif stopwatch:
                stopwatch.another_batch(samples, waited)

    def _end_dropped_epochs(self) -> None:
        """`next(iter(loader))` drops its iterator before the step has even begun."""
        for feed in [feed for feed in self._leads.values() if feed.over]:
            self._end_epoch(feed)

    def _end_epoch(self, feed: Feed) -> None:
        role = feed.role or ""
        if self._leads.get(role) is feed:
            del self._leads[role]
            if stopwatch := self._stopwatches.pop(role, None):
                stopwatch.end(whole=feed.whole)
        if role == EVAL:
            self.evaluation.end()

    def _lacks_loader(self) -> bool:
        return TRAIN not in self._leads and self._counts_role(TRAIN)

    def _counts_role(self, role: str) -> bool:
        return self.automatic and role not in self._users_roles

    def _leave_to_user(self, role: str) -> None:
        """Take back what was counted of a loop that the program turns out to measure itself."""
        if role not in self._users_roles:
            self._users_roles.add(role)
            self._stopwatches.pop(role, None)
            if role == TRAIN:
                self._loaderless.stop()
            if role in self._counted_roles:
                self._store.channels["loop"].pop(role, None)
