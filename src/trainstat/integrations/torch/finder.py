"""Tells training from evaluation in a loop that nobody has marked, and counts its steps.

A loader's batches are training data if a backward pass follows them, and evaluation data if only
forward passes do. Until one of the two has happened they wait, uncounted.
"""

from threading import get_ident
from typing import Any

from trainstat.integrations.torch.evaluation import Evaluation
from trainstat.integrations.torch.feed import EVAL, TRAIN, Feed
from trainstat.integrations.torch.forward import ForwardTimes
from trainstat.integrations.torch.found_loop import FoundLoop
from trainstat.integrations.torch.loaderless import Loaderless, is_model
from trainstat.integrations.torch.patching import Args, Kwargs
from trainstat.integrations.torch.updates import Updates
from trainstat.runtime import clock, process
from trainstat.store.store import Store
from trainstat.tracking.batch_size import BatchSize
from trainstat.tracking.timeline import EVALUATION, RUNS_LOOP, Timeline

_MAX_REMEMBERED = 64  # loaders, and modules


class LoopFinder:
    """Finds the evaluation phase and the optimiser steps, and with `automatic` the loops too."""

    def __init__(self, store: Store, forward_times: ForwardTimes) -> None:
        self.automatic = self.paused = False
        self.name: str | None = None  # the first one given to `instrument`
        self._forward_times = forward_times
        self._timeline, self.faults = store.part(Timeline), store.faults
        self.evaluation = Evaluation(self._timeline)
        self._updates, self._loaderless = Updates(store), Loaderless(store)
        self._latest: Feed | None = None  # the last to give a batch, until a backward pass
        self._waiting: list[Feed] = []  # those with uncounted batches
        self._loops = {role: FoundLoop(store, role) for role in (TRAIN, EVAL)}
        self._training, self._evaluating = self._loops[TRAIN], self._loops[EVAL]
        self._training_loaders: set[int] = set()
        self._modes: dict[int, bool] = {}  # each trained module's `training` at the time
        self._unused = 0  # training steps that no backward pass has followed yet
        self._in_step = False  # between a training batch or forward pass and its backward pass
        store.refreshers.append(self._refresh)

    def found_feed(self, loader: int, made: float, set_up: float) -> Feed:
        return Feed(self, loader, made, set_up, tracked=False)

    def tracked_feed(self, loader: int, began: float) -> Feed | None:
        """For an epoch of a loader that the program tracks, which must not be counted again."""
        if not self._timeline.claim(RUNS_LOOP):  # another thread prefetches for the training loop
            self._leave_to_user(TRAIN)
        elif self.paused:
            self.user_stepped()
        else:
            set_up = clock.monotonic() - began
            return Feed(self, loader, began, set_up, tracked=True)
        return None

    def may_count(self, role: str) -> bool:
        """Whether to count this loop on the program's behalf. True marks it as counted."""
        loop = self._loops.get(role)  # a framework has other loops too
        if not self.automatic or (loop and loop.left_to_user):
            return False
        if loop:
            loop.counted = True
        return True

    def pause(self, paused: bool) -> None:
        """The finder is paused while a framework's callback follows the loop."""
        self.evaluation.end()
        self.paused = paused
        self._updates.overruled |= paused

    def stop_counting(self) -> None:
        self.automatic = False
        for loop in self._loops.values():
            loop.stop_recording()

    def user_stepped(self) -> None:
        evaluates = self._timeline.phase == EVALUATION or self.evaluation.paused
        self._leave_to_user(EVAL if evaluates else TRAIN)
        self._updates.new_step()

    def samples_in(self, batch: object, size: BatchSize) -> int | str | None:
        """The samples, or why they are unknown; None if loops are not being counted."""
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
            and self._training.lead is None
        ):
            self._end_epoch(feed)  # its latest batch was trained on, so it is no evaluation
            self._assign(feed, TRAIN)
        if feed.role == EVAL:
            self.evaluation.begin()
        elif feed.role == TRAIN or not feed.drawn:
            if self._waiting or not feed.drawn or self._evaluating.lead:
                self._settle_ended(training_goes_on=feed.role == TRAIN)
            if self.evaluation.pending:
                self.evaluation.end()
        if feed.role:
            self._loops[feed.role].requested(feed)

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
            self._waiting.remove(feed)  # drawn just before a `break`, or never given to a model
        self._end_epoch(feed)

    def forward(
        self, module: Any, trains: bool, args: Args, kwargs: Kwargs, *, watched: bool
    ) -> bool:
        """Return whether this pass is an evaluation by itself, with no loader to end it.

        `trains` says that gradients are on, and `watched` that the module's forward time is taken.
        """
        mode, latest = self._modes.get(id(module)), self._latest
        named = self.name is not None and watched
        training = getattr(module, "training", False)  # a frozen TorchScript module has none
        switched = not training and (mode or (named and mode is None))  # by `.eval()`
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
            self._train(module, training, args, kwargs)
            is_vacant = self.automatic and not watched and self._forward_times.is_empty()
            if is_vacant and is_model(module):
                self._forward_times.watch(module, TRAIN)
            return False
        # A pass without gradients within a step is a teacher's or a generator's. A loop with no
        # loader does not show where its steps begin, so there only a named model is evaluated.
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
            self._training.counted = True
            self._updates.new_step()

    def updated(self, optimizer: Any) -> None:
        if self._waiting:  # the gradients came from `torch.autograd.grad`
            self._take_as_training()
        if (lead := self._training.lead) and lead.over:
            self._end_epoch(lead)
        first = self._updates.stepped(
            optimizer, self.name or (TRAIN if self.automatic else "default")
        )
        counts = self.automatic and not self._training.left_to_user
        if counts and self._loaderless.updated(optimizer, first=first):
            self._training.counted = True
            self._updates.new_step()
        if first and self.automatic:
            self._updates.rate(optimizer)

    def clipped(self, norm: Any) -> None:
        if self.automatic:
            self._updates.log("grad_norm", norm)

    def _train(self, module: Any, training: bool, args: Args, kwargs: Kwargs) -> None:
        if self.evaluation.pending:
            self.evaluation.end()
        self._in_step = True
        if id(module) not in self._modes and len(self._modes) >= _MAX_REMEMBERED:
            self._modes.popitem()  # the newest, such as a loss module that each step makes anew
        self._modes[id(module)] = training
        if not self._unused and self._lacks_loader():
            self._loaderless.forward(module, training, args, kwargs)

    def _take_as_training(self) -> None:
        if self.evaluation.pending:
            self.evaluation.end()
        self._latest, self._in_step = None, False
        feeds = sorted(self._waiting, key=lambda feed: not feed.tracked) if self._waiting else []
        for feed in feeds:
            if feed.role is None:
                if feed.thread != get_ident() and not feed.tracked:
                    self._waiting.remove(feed)  # only the training thread's loaders are followed
                elif feed.was_a_peek(feeds, has_trained=feed.loader in self._training_loaders):
                    feed.peeked = True
                    self._waiting.remove(feed)
                else:
                    self._assign(feed, TRAIN)
            self._count(feed)

    def _take_up_again(self, feed: Feed) -> None:
        """A feed that was taken for a peek is asked for another batch.

        In the very next step, that makes it the first of two loaders. Later, it starts afresh.
        """
        feed.peeked = False
        if self._updates.count <= feed.updates + 1 and feed.loader not in self._training_loaders:
            self._waiting.append(feed)
            self._assign(feed, TRAIN)
        else:
            feed.waiting, feed.drawn, feed.began = [], 0, feed.asked
            feed.used = feed.evaluated = False

    def _refresh(self) -> None:
        """A program's last evaluation has nothing after it that would show what it was."""
        if self._timeline.is_training_thread():
            self._settle_ended(training_goes_on=False)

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
        loop = self._loops[role]
        if loop.lead is None:
            if role == TRAIN:
                self._unused = 0
                self._loaderless.stop()
            loop.begin_epoch(feed, record=self.may_count(role))
        # Until it trains, this process may be no rank, and must stay silent.
        steps = loop.count(feed, warn=bool(self._training_loaders))
        if steps and role == TRAIN:
            self._unused += steps
            self._updates.new_batch()

    def _end_dropped_epochs(self) -> None:
        """`next(iter(loader))` drops its iterator before the step, whose epoch ends here."""
        for loop in self._loops.values():
            if loop.lead and loop.lead.over:
                self._end_epoch(loop.lead)

    def _end_epoch(self, feed: Feed) -> None:
        if feed.role and (loop := self._loops[feed.role]).lead is feed:
            loop.end_epoch(whole=feed.whole)
        if feed.role == EVAL:
            self.evaluation.end()

    def _lacks_loader(self) -> bool:
        return self._training.lead is None and self.automatic and not self._training.left_to_user

    def _leave_to_user(self, role: str) -> None:
        if not self._loops[role].left_to_user:
            if role == TRAIN:
                self._loaderless.stop()
            self._loops[role].leave_to_user()
