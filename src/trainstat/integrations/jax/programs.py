"""What one call of a compiled program does, worked out once from its jaxpr."""

from collections import Counter
from collections.abc import Collection, Iterator
from math import prod
from typing import Any

import jax
from jax._src.interpreters.partial_eval import dce_jaxpr
from msgspec import Struct
from msgspec.structs import replace

from trainstat.integrations.jax import losses
from trainstat.integrations.jax.flops import FAST_FLOAT32
from trainstat.integrations.jax.values import Shape, Value, is_float, is_plain, rows_of
from trainstat.integrations.jax.walk import Part, Walk

Shapes = frozenset[tuple[Shape, int]]  # those that are alike are numbered

_FAST_FLOAT32 = {"gpu": "tf32", "tpu": "bfloat16"}


class Output(Struct, frozen=True):
    """Finds one array in a result without flattening all of it."""

    keys: tuple[Any, ...]
    leaf: int | None  # of what those lead to, unless that is the array

    @classmethod
    def at(cls, tree: Any, leaf: int) -> "Output":
        keys = []
        while (node := tree.node_data()) and node[0] in (tuple, list, dict):
            for place, tree in enumerate(tree.children()):  # noqa: B020
                if leaf < tree.num_leaves:
                    keys.append(node[1][place] if node[0] is dict else place)
                    break
                leaf -= tree.num_leaves
        return cls(tuple(keys), leaf if node else None)

    def of(self, result: Any) -> Any:
        for key in self.keys:
            result = result[key]
        return result if self.leaf is None else jax.tree.leaves(result)[self.leaf]


class Program(Struct, frozen=True):
    """The counts are the whole job's until `on` has taken this process's share."""

    trains: Shapes = frozenset()  # of the weights that get gradients
    takes: Shapes = frozenset()  # of the inputs, if it runs a model and trains none
    makes: Shapes = frozenset()  # of the outputs, likewise
    samples: int | None = None
    tokens: int | None = None
    flops: int | str | None = None
    updates: int | None = 0  # gradients that it applies, or hands to `MultiSteps`
    accumulates: int | None = 1  # `MultiSteps` applies so many at once
    weight: int = 0  # a trained one's place among the inputs
    output: Output | None = None  # the loss, or else any that shows when the call is done
    has_loss: bool = False
    total: int | None = None  # the place of an input, if the output is that plus the loss
    divisor: float = 1.0  # of the loss
    dtype: str = ""
    devices: tuple[Any, ...] = ()  # this process's
    is_shared: bool = False  # with other processes

    @classmethod
    def of(cls, closed: Any, out_tree: Any, trained: Shapes) -> "Program":
        """`trained` has the shapes of the weights that are known so far."""
        names = closed.jaxpr.debug_info.result_paths
        # Without what XLA will drop, such as the gradients of frozen weights.
        jaxpr, _ = dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), instantiate=True)
        walk = Walk(jaxpr, Part.OUTSIDE, {shape for shape, _ in trained})
        made = {i: value for i, value in enumerate(walk.outputs) if value.made_by}
        plain = [i for i in made if is_plain(jaxpr.outvars[i])]
        last = Output.at(out_tree, plain[-1]) if plain else None
        if not (weights := _weights(walk, jaxpr, made.values())):
            program = cls(output=last, accumulates=walk.accumulates)
            if not walk.has_products or any(value.is_gradient for value in made.values()):
                return program
            samples, tokens = _batch(Walk(jaxpr, Part.FORWARD), trained)
            takes, makes = _shapes(walk.inputs), _shapes(made.values())
            return replace(program, takes=takes, makes=makes, samples=samples, tokens=tokens)
        ranks = {i: losses.rank(v, names[i], is_deep=walk.has_products) for i, v in made.items()}
        loss = max(filter(ranks.get, ranks), key=ranks.__getitem__, default=None)
        total = 0 if loss is None else made[loss].added_to
        samples, tokens = _batch(walk, _shapes(weights))
        flops, bits = Counter[str](), sum(weight.inputs for weight in weights)
        for (dtype, inputs), count in walk.flops.items():
            if not inputs & bits:  # else the model is run once more, and learns nothing from it
                flops[dtype] += count
        return cls(
            trains=_shapes(weights),
            samples=samples,
            tokens=tokens,
            flops=walk.unknown or flops.total() or None,
            updates=(None if walk.update.doubt else walk.update.turns) if walk.update else 0,
            accumulates=walk.accumulates,
            weight=walk.inputs.index(weights[0]),
            output=last if loss is None else Output.at(out_tree, loss),
            has_loss=loss is not None,
            total=total.bit_length() - 1 if total else None,
            divisor=1.0 if loss is None else made[loss].divisor,
            dtype=max(flops, key=flops.__getitem__, default=""),
        )

    def on(self, devices: Collection[Any]) -> "Program":
        """With this process's share of the work of these devices."""
        here = jax.process_index()
        own = tuple(sorted((d for d in devices if d.process_index == here), key=lambda d: d.id))
        before = sum(device.process_index < here for device in devices)

        def share(count: Any) -> Any:
            if not (isinstance(count, int) and own):
                return count
            return count * (before + len(own)) // len(devices) - count * before // len(devices)

        is_fast = own and self.dtype == FAST_FLOAT32
        return replace(
            self,
            samples=share(self.samples),
            tokens=share(self.tokens),
            flops=share(self.flops),
            dtype=_FAST_FLOAT32.get(own[0].platform, "float32") if is_fast else self.dtype,
            devices=own,
            is_shared=len(own) < len(devices),
        )


def _weights(walk: Walk, jaxpr: Any, outputs: Collection[Value]) -> list[Value]:
    """The inputs that are updated, or else one for each gradient that is returned."""
    pairs = zip(walk.inputs, jaxpr.invars, strict=True)
    bits = walk.used & ~walk.fed & (walk.updated or walk.used)
    found = [value for value, variable in pairs if value.inputs & bits and is_float(variable)]
    if walk.updated:
        return found
    gradients = _shapes([value for value in outputs if value.is_gradient])
    return [value for value, key in zip(found, _numbered(found), strict=True) if key in gradients]


def _batch(walk: Walk, weights: Shapes) -> tuple[int | None, int | None]:
    """The samples and the tokens. The batch's first dimension is the one that activations keep."""
    read = _shapes([value for value in walk.inputs if value.inputs & walk.used])
    only_weights = {shape for shape, _ in weights} - {shape for shape, _ in read - weights}

    def may_be_batch(value: Value) -> bool:
        is_kept = walk.votes[rows_of(value)] or (
            value.shape[1:] and prod(value.shape) in walk.lookups
        )
        return bool(rows_of(value) and is_kept and value.shape not in only_weights)

    others = [each for each in walk.arguments.values() if may_be_batch(each.value)]
    first = max(others, key=lambda each: walk.votes[rows_of(each.value)], default=None)
    if first is None or not first.scope.passes:
        return None, None
    samples = rows_of(first.value) * first.value.slices * first.scope.passes
    tokens = next((ids for ids in walk.lookups if ids > samples and not ids % samples), None)
    # A Python loop over micro-batches makes a pass for each. Passes on one batch count once.
    kind = first.value.inputs, first.value.shape
    parts = {e.place: e.value for e in others if (e.value.inputs, e.value.shape) == kind}
    passes = len(set(parts.values()))
    # Under `vmap`, a second dimension that the layers keep is a micro-batch's or a sequence's.
    both = prod(first.value.shape[:2])
    are_tokens = both // first.value.shape[0] * samples == tokens
    is_unclear = both in walk.mapped and both > first.value.shape[0] and not are_tokens
    return None if is_unclear else samples * passes, tokens and tokens * passes


def _shapes(values: Collection[Value]) -> Shapes:
    return frozenset(_numbered(values))


def _numbered(values: Collection[Value]) -> Iterator[tuple[Shape, int]]:
    seen = Counter[Shape]()
    for value in values:
        seen[value.shape] += 1
        yield value.shape, seen[value.shape]
