"""The FLOPs of each pass: the sum of its calls', its backward pass's and those in between.

Each part is watched when it is new, and recalled by its signature after that.
"""

import math
from collections.abc import Hashable
from time import perf_counter
from typing import Any

import torch
from msgspec import Struct, field
from torch import nn

from trainstat.integrations.torch.flops import nodes
from trainstat.integrations.torch.flops.extras import RARE, Extras
from trainstat.integrations.torch.flops.memory import (
    MAX_SIGNATURES,
    Memory,
    Signature,
    settings_of,
    signature_of,
)
from trainstat.integrations.torch.flops.transforms import BY_FUNC, InnerPasses
from trainstat.integrations.torch.flops.watch import UNKNOWN, Watch, here
from trainstat.integrations.torch.patching.private import nodes_made
from trainstat.integrations.torch.patching.probe import Args, Kwargs
from trainstat.model.phases import BACKWARD, COMPILE, DATA, OPTIMIZER
from trainstat.runtime import clock, words
from trainstat.tracking.threads import Thread

# A call's key is a hash above its FLOPs. So `Thread.key`, the sum of a pass's keys, both tells the
# pass from others and holds the FLOPs of its calls, also of those that took the short way.
_HASH = 1 << 128
_TOLERANCE = 0.01  # between a recalled count and a watched one
_TRIALS = 3  # watched passes that must agree with the memory before it is trusted
_WARY_PASSES = 100  # without the short way, after it has nearly missed a difference
_LOOK_SECONDS = 10.0  # between passes that may not take the short way
_CHECK_SHARE = 0.0001  # of the time, for watching passes that are known
_MAX_SIZES = 256
_DATA, _BACKWARD, _COMPILE, _OPTIMIZER = map(words.slot, (DATA, BACKWARD, COMPILE, OPTIMIZER))

Model = Any  # that of `step/models.py`, which is above this package


class Pass(Struct):
    """What has been seen since the latest backward pass, while the short way was closed."""

    spent: float  # on watching, before it
    first_node: int | None = None
    keys: int = 0
    kind: int = 0  # a hash of the calls' kinds, and of how many nodes each made
    sizes: tuple[int, ...] = ()
    between: int = 0  # the FLOPs seen outside calls
    is_watched: bool = True  # from the first call on
    has_surprised: bool = False
    inner: InnerPasses = field(default_factory=InnerPasses)


class Call(Struct):
    signature: Signature
    owner: Hashable
    training: bool
    first_node: int
    recalled: int | None
    is_usual: bool  # its backward pass may go by unseen, so it is not noted in the `Pass`
    last_compiled: float  # when its thread had, before it


class Counter:
    """One thread's."""

    def __init__(self, thread: Thread) -> None:
        self.thread, self.watch = thread, here.watch
        self.why_stopped: str | None = None
        self.call: Call | None = None
        self._memory, self._extras, self._pass = Memory(), Extras(), Pass(0.0)
        self._doubt = self._trials = _TRIALS  # passes are watched until so many more have agreed
        self._wary, self._traces, self._next_check = 0, True, math.inf
        self._next_look = clock.monotonic() + _LOOK_SECONDS
        self._trained: dict[int, Model] = {}  # the latest that were called in training mode
        self._previous = 0  # a hash of the latest backward pass's signature
        self.watch.reset()
        thread.key, thread.flops, thread.is_usual = 0, {}, False

    def module_began(self, model: Model, args: Args, kwargs: Kwargs) -> None:
        """The first of `args` is the module."""
        module, grad = args[0], torch.is_grad_enabled()
        training = not model.has_weights or getattr(model.module(), "training", True)
        trains = model.has_weights and training and grad
        if not (trains or self.thread.key) and self._is_evaluating():
            model.is_usual &= not grad and [*self._trained.values()] == [model]
            self.watch.close()
            return
        # A loss may be a new module at each step.
        owner: Any = model.serial if model.has_weights else type(module)
        values = *args[1:], *kwargs.values()
        settings, has_dropped = settings_of(values if model.has_weights else (), model.settings)
        if has_dropped:  # from now on, only watching can show its effect
            self._doubt = max(self._doubt, _TRIALS)
        signature = signature_of((owner, grad, training, settings), values)
        self.call = self.began(signature, owner, training=training, is_new=model.is_new)
        self.watch.in_call = True
        if not self.call.is_usual:
            self.watch.update()
        if self.watch.is_open and isinstance(module, nn.DataParallel) and module.device_ids[1:]:
            self.watch.cannot("DataParallel runs the model on other threads")

    def module_ended(self, model: Model, *, failed: bool) -> None:
        if (call := self.call) is None:
            return
        self.call, self.watch.in_call = None, False
        if not call.is_usual:
            self.watch.update()
        model.key = self.ended(call, failed=failed)
        if failed or not (model.key and call.training):
            model.is_usual = False
        elif model.has_weights and model.serial not in self._trained:
            self._trained = dict([*self._trained.items()][-7:]) | {model.serial: model}

    def began(
        self, signature: Signature, owner: Hashable, *, training: bool = True, is_new: bool = False
    ) -> Call:
        watch, this, recalled = self.watch, self._pass, self._memory.recall(signature)
        if self._extras.are_endless and not (training and torch.is_grad_enabled()):
            watch.close()
            recalled = recalled or 0
        elif recalled is None or (self._doubt and this.first_node is None):
            watch.open(traces=self._traces or is_new)
        self.thread.is_usual &= not watch.is_open and signature in self._memory
        is_usual, compiled = self.thread.is_usual, self.thread.word[_COMPILE]
        call = Call(signature, owner, training, nodes_made(), recalled, is_usual, compiled)
        if not call.is_usual:
            this.is_watched &= watch.is_open
            this.between += watch.take()
            if this.first_node is None:
                this.first_node = call.first_node
        return call

    def ended(self, call: Call, *, failed: bool = False) -> int:
        """Add the call to the pass, and return its key."""
        thread, this = self.thread, self._pass
        # Tracing makes autograd nodes too, so a call that compiled is unlike the next of its kind.
        is_reliable = not failed and thread.word[_COMPILE] == call.last_compiled
        flops, made = self._count(call, is_reliable=is_reliable), nodes_made() - call.first_node
        if flops and not (made and call.training):
            self._be_wary(RARE)  # or the passes until the next such call would go by uncounted
            if self._extras.add(call.owner, flops, thread.word[_DATA]) and not thread.key:
                this.between = 0
            flops = 0
        elif made and not thread.key:
            drawn = thread.word[_DATA]
            self._extras.trains(call.owner, drawn if drawn > thread.word[_BACKWARD] else None)
        return self._add(call, made, flops) if made else 0

    def backward_began(self, args: Args, *, trains: bool, is_compiled: bool) -> Any:
        """Returns what `backward_ended` takes."""
        thread, watch, this = self.thread, self.watch, self._pass
        roots, _, _, makes_graph, inputs = args[:5]
        call, is_whole = None, thread.key == this.keys  # or the short way was open
        if trains and not is_whole and thread.key in thread.flops:
            watch.close()
            return None, []
        if trains and not is_whole:  # known calls, but never yet together
            self.nearly_missed()
        if not (trains and thread.key):  # the short way knows nothing of such a pass
            self._be_wary(2)
        if not watch.in_call:
            if not (trains or self._is_evaluating()):
                this.inner.add(inputs, thread.word[_OPTIMIZER])
            if trains and self._is_evaluating():
                self._trained.clear()  # they train in that mode
            made = nodes_made() - (this.first_node or 0)
            what = this.kind or self._previous, thread.key - this.keys, made, len(inputs or ())
            kind, sizes = signature_of((what, len(this.sizes)), roots)
            self._previous = hash(signature := Signature(kind, this.sizes + sizes))
            call = self.began(signature, None)
        if not watch.is_open:
            return call, []
        began = perf_counter()
        if call:
            watch.flops, this.between = this.between, 0
        watch.follow_backward(makes_graph=makes_graph)
        if is_compiled:
            watch.cannot("compiled autograd hides the backward pass")
        handles = [] if is_compiled else nodes.prepare(watch, roots, finds_unseen=is_whole)
        watch.spent += perf_counter() - began
        return call, handles

    def backward_ended(self, began: Any, *, trains: bool, failed: bool) -> int | str | None:
        (call, handles), thread = began, self.thread
        Watch.backward, self.watch.makes_graph = None, False
        for handle in handles:
            handle.remove()
        calls, is_reliable = thread.key, thread.key == self._pass.keys and not failed
        if call:
            flops = self._count(call, is_reliable=is_reliable)
            call.signature = Signature(call.signature.kind, ())  # the pass has those sizes
            self._add(call, 0, flops)
        if not trains:
            return self.stop(BY_FUNC) if self._pass.inner.are_training() else None
        if call is None:
            thread.key = int(thread.flops.get(calls) or 0)
        elif calls and is_reliable:
            self._tell_short_way(calls, thread.key % _HASH)
        total = self.pass_ended()
        return None if failed else total

    def pass_ended(self) -> int | str | None:
        thread, watch, this = self.thread, self.watch, self._pass
        flops, was_open = thread.key % _HASH + self._extras.settle(), watch.is_open
        thread.key, watch.flops, self._pass = 0, 0, Pass(watch.spent)
        if was_open:
            watch.close()
            self._judge(this)
        if watch.fault:
            raise watch.fault
        if flops >= UNKNOWN:
            return self.stop(watch.why)
        thread.is_usual &= not (was_open or self._doubt or self._wary)
        self._wary = max(self._wary - 1, 0)
        return flops or None

    def job_ended(self) -> str | None:
        """Why there is no count, if only now it is clear that no backward pass will come."""
        return self.stop(BY_FUNC) if self._pass.inner.counts else None

    def poll(self) -> None:
        """The short way does not notice all, and no signature shows a weight that has thawed."""
        if (now := clock.monotonic()) >= self._next_look:
            self._next_look = now + _LOOK_SECONDS
            self._be_wary(1)
            if now > self._next_check:
                self.check()

    def check(self) -> None:
        self._doubt, self._traces, self.thread.is_usual = self._doubt or 1, True, False

    def nearly_missed(self) -> None:
        self._be_wary(_WARY_PASSES)

    def stop(self, why: str) -> str:
        """A total with a pass left out would be wrong for good, so there is no need to go on."""
        self.why_stopped, self.thread.is_usual = why, False
        self.thread.key, self.thread.flops = 0, {0: why}
        self.watch.reset()
        return why

    def _count(self, call: Call, *, is_reliable: bool) -> int:
        watch, old = self.watch, call.recalled
        if not watch.is_open:
            if old is None or (self._doubt and self._trials > _TRIALS and watch.is_over_budget()):
                watch.cannot("the work changes too often for the time that counting may take")
                return watch.take()
            return old
        new = watch.take()
        self._pass.has_surprised |= old is None or _differ(old, new)
        if is_reliable:
            if old is not None and _differ(old, new):
                self._memory.clear()
                self.thread.flops.clear()
                self._doubt = self._trials = min(8 * self._trials, 1 << 30)
            self._memory.learn(call.signature, new)
        return new

    def _add(self, call: Call, made: int, flops: int) -> int:
        this, signature = self._pass, call.signature
        key = hash((signature, made)) * _HASH + flops
        self.thread.key += key
        if call.is_usual:
            return key
        this.kind = hash((this.kind, signature.kind, made))
        this.sizes += signature.sizes
        if len(this.sizes) > _MAX_SIZES:
            this.kind, this.sizes = hash((this.kind, this.sizes)), ()
        this.keys += key
        return key

    def _judge(self, this: Pass) -> None:
        if not this.is_watched:  # the backward pass was new, so its calls may have changed too
            self._doubt = self._doubt or 1
        elif self._doubt and not this.has_surprised:
            now, cost = clock.monotonic(), self.watch.spent - this.spent
            self._doubt, self._traces = self._doubt - 1, False
            self._next_check = now + min(cost / _CHECK_SHARE, now - self.watch.born)

    def _tell_short_way(self, calls: int, flops: int) -> None:
        """It knows a pass by its calls alone."""
        passes = self.thread.flops
        if isinstance(old := passes.get(calls), int) and _differ(old, flops):
            self.nearly_missed()
        if len(passes) >= MAX_SIGNATURES:
            passes.clear()
        passes[calls] = flops

    def _be_wary(self, passes: int) -> None:
        self._wary, self.thread.is_usual = max(self._wary, passes), False

    def _is_evaluating(self) -> bool:
        for model in self._trained.values():
            if (module := model.module()) is not None and module.training:
                return False
        return any(model.module() is not None for model in self._trained.values())


def _differ(old: int, new: int) -> bool:
    return abs(new - old) > _TOLERANCE * old
