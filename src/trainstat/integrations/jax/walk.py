"""One walk through a jaxpr, which follows where each value comes from.

JAX marks the equations of a differentiated function with `jvp(` in their name stack, those of its
backward pass with `transpose(`, and what `jax.checkpoint` repeats with `rematted_computation`.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from enum import Enum
from math import prod
from typing import Any, NamedTuple

from jax._src.core import Literal, jaxprs_in_params
from jax._src.source_info_util import user_frame
from msgspec.structs import replace

from trainstat.integrations.jax import flops, losses, roots
from trainstat.integrations.jax.values import Shape, Value, is_float, rows_of

Part = Enum("Part", "OUTSIDE FORWARD BACKWARD REPEATED")

_MARK = re.compile(r"\b(jvp|transpose)\(")
_WHILE = "a `while_loop` does not say how often it runs"
_KEEP_MEANING = ("convert_element_type", "broadcast_in_dim", "reshape", "transpose", "pvary")


class Scope(NamedTuple):
    part: Part
    times: int = 1  # that the whole job runs this code in one call
    passes: int = 1  # that it runs the model, or this code outside of it; 0 if unknown
    turns: int = 1  # `times`, on one device
    doubt: str = ""  # why those may be wrong
    is_mapped: bool = False  # by `vmap`


class Argument(NamedTuple):
    """A value as the model first uses it: a weight, a part of the batch or something else."""

    value: Value
    place: int  # of its forward pass among those in the program's text
    scope: Scope


class Walk:
    def __init__(self, jaxpr: Any, part: Part, weights: Collection[Shape] = ()) -> None:
        """`weights` has the shapes of those that are known so far."""
        self.flops = Counter[tuple[str, int]]()  # by dtype, and by inputs if outside the model
        self.unknown = ""  # why those are not all
        self.has_products = False
        self.arguments: dict[tuple[Value, int], Argument] = {}
        self.votes = Counter[int]()  # how many values keep an argument's first dimension
        self.lookups: list[int] = []  # the ids that each embedding takes
        self.mapped: set[int] = set()  # the rows of each first layer under `vmap`
        self.used = 0  # the inputs that the model reads
        self.fed = 0  # those of them that pass through its layers, and so are no weights
        self.updated = 0  # the others to which a gradient is added
        self.update: Scope | None = None  # of the last sum of a weight and a gradient
        self.accumulates: int | None = 1  # so many gradients for an update
        self._place, self._latest, self._weights = 0, Part.FORWARD, weights
        self.inputs = [Value(_shape(v), 1 << i, 1 << i) for i, v in enumerate(jaxpr.invars)]
        self.outputs = self._jaxpr(jaxpr, self.inputs, Scope(part))

    def _jaxpr(self, jaxpr: Any, inputs: Sequence[Value], scope: Scope) -> list[Value]:
        values = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> Value:
            if isinstance(atom, Literal):
                return Value(shape := _shape(atom), constant=None if shape else _number(atom))
            return values.get(atom) or values.setdefault(atom, Value(_shape(atom)))

        for equation in jaxpr.eqns:
            operands = [*map(read, equation.invars)]
            results = self._equation(equation, operands, _within(scope, equation))
            for variable, value in zip(equation.outvars, results, strict=True):
                values[variable], noted = value, roots.nearness.get(variable)
                if noted and (noted > value.nearness or not value.nearness):
                    value.nearness = noted
        return [*map(read, jaxpr.outvars)]

    def _equation(self, equation: Any, operands: list[Value], scope: Scope) -> list[Value]:
        name, settings = equation.primitive.name, equation.params
        if name == "scan":
            return self._scan(equation, operands, scope)
        if name == "shard_map":
            return self._shard_map(equation, operands, scope)
        if name == "cond":
            return self._cond(settings["branches"], operands[1:], scope)
        if name == "while":
            passes = 0 if scope.part is Part.OUTSIDE else scope.passes
            scope = scope._replace(passes=passes, doubt=_WHILE)
            body, skipped = settings["body_jaxpr"].jaxpr, settings["cond_nconsts"]
            return self._jaxpr(body, operands[skipped:], scope)
        bodies = [] if name.startswith(flops.KERNELS) else [*jaxprs_in_params(settings)]
        if len(bodies) == 1 and _signature(bodies[0]) == _signature(equation):  # a call
            return self._jaxpr(bodies[0], operands, scope)
        for body in bodies:
            unseen = scope._replace(doubt=f"`{name}` does not say how often it runs its parts")
            self._jaxpr(body, [Value(_shape(each)) for each in body.invars], unseen)
        self._note(equation, operands, scope)
        return [self._result(equation, each, operands, scope) for each in equation.outvars]

    def _scan(self, equation: Any, operands: list[Value], scope: Scope) -> list[Value]:
        """What is sliced or stacked has one dimension more than in the body. The rest is whole."""
        body, length = equation.params["jaxpr"].jaxpr, equation.params["length"]
        in_model = scope.part is not Part.OUTSIDE
        whole = _alike(equation.invars, body.invars)
        slices = [
            replace(each, shape=each.shape[1:], slices=each.slices * (length if in_model else 1))
            for each in operands[whole:]
        ]
        inner = scope._replace(
            times=scope.times * length,
            turns=scope.turns * length,
            passes=scope.passes * (1 if in_model else length),
        )
        update, carries = self.update, _alike(equation.outvars, body.outvars)
        results = self._jaxpr(body, operands[:whole] + slices, inner)
        for carried, variable in zip(results[:carries], body.outvars, strict=False):
            if carried.made_by == "add" and variable not in roots.nearness and length > 1:
                carried.is_multiple |= self.update is not update
                carried.added_to = 0
        return [replace(r, shape=_shape(v)) for r, v in zip(results, equation.outvars, strict=True)]

    def _shard_map(self, equation: Any, operands: list[Value], scope: Scope) -> list[Value]:
        body, sizes = equation.params["jaxpr"], equation.params["mesh"].shape
        devices = prod(sizes[axis] for axis in equation.params["newly_manual_axes"])
        shards = [
            replace(each, shape=_shape(v), shards=each.shards * _ratio(each.shape, _shape(v)))
            for each, v in zip(operands, body.invars, strict=True)
        ]
        results = self._jaxpr(body, shards, scope._replace(times=scope.times * devices))
        pairs = zip(results, equation.outvars, strict=True)
        return [replace(each, shape=_shape(v), shards=1) for each, v in pairs]

    def _cond(self, branches: Any, operands: list[Value], scope: Scope) -> list[Value]:
        before, update, counts, outcomes = self.flops, self.update, [], []
        for branch in branches:
            self.flops = Counter()
            outcomes.append(self._jaxpr(branch.jaxpr, operands, scope))
            counts.append(self.flops)
        if any(count != counts[0] for count in counts):
            self.unknown = "the branches of a `cond` differ in their work"
        if self.update and self.update is not update:
            self.update = scope._replace(doubt="a `cond` does not say which branch runs")
        self.flops = before + counts[0]
        each = zip(*outcomes, strict=True)
        return [max(values, key=lambda v: (v.is_gradient, v.is_smooth)) for values in each]

    def _note(self, equation: Any, operands: list[Value], scope: Scope) -> None:
        """Take in what an equation says about the program."""
        name, part = equation.primitive.name, scope.part
        if part is Part.FORWARD:
            self._place += self._latest is Part.BACKWARD
            for value in operands:
                if not value.in_model:
                    self.used |= value.inputs
                    argument = Argument(value, self._place, scope)
                    self.arguments.setdefault((value, self._place), argument)
        if part in (Part.FORWARD, Part.BACKWARD):
            self._latest = part
        if part is Part.OUTSIDE and any(value.is_gradient for value in operands):
            for value in operands if name in ("add", "sub") else ():
                is_weight = value.inputs & self.used and not value.inputs & self.fed
                if is_weight and not (value.is_gradient or value.in_model):
                    self.update, self.updated = scope._replace(), self.updated | value.inputs
        elif name in flops.PRODUCTS or name.startswith(flops.KERNELS):
            self._count(equation, operands, scope)
        elif name == "gather" and part is Part.FORWARD:
            (table, ids), sizes = operands, equation.params["slice_sizes"]
            if sizes == (1, *table.shape[1:2]) and sizes[1:] and is_float(equation.outvars[0]):
                self._look_up(table, ids, scope)
        elif name == "eq" and not operands[0].shape and _is_in_multi_steps(equation):
            last = operands[1].constant  # it updates if `mini_step == every_k_schedule - 1`
            self.accumulates = None if last is None else int(last) + 1

    def _count(self, equation: Any, operands: list[Value], scope: Scope) -> None:
        name, in_backward = equation.primitive.name, scope.part is Part.BACKWARD
        self.has_products = True
        if scope.part is Part.REPEATED:
            return
        if name not in flops.PRODUCTS:
            self.unknown = f"`{name}` does not say what it computes"
            return
        left, right = operands[:2]
        count = flops.of_product(
            equation, in_backward=in_backward, is_flipped=right.made_by == "rev"
        )
        inputs = left.inputs | right.inputs if scope.part is Part.OUTSIDE else 0
        self.flops[flops.dtype_of(equation), inputs] += count * scope.times
        self.unknown = self.unknown or scope.doubt
        if scope.part is Part.FORWARD and not right.is_deep:
            self._layer(name, left, right, scope)

    def _layer(self, name: str, left: Value, right: Value, scope: Scope) -> None:
        """In a first layer a weight may be on the left, so that alone shows no batch."""
        meets_weight = right.shape in self._weights and left.shape not in self._weights
        if left.shape[1:] and (left.is_deep or meets_weight):
            self.fed |= left.leads
        if scope.is_mapped and not left.is_deep:
            stacks = (prod(each.shape[:2]) for each in (left, right) if each.shape[2:])
            self.mapped.update(left.shape[:1] if name.startswith("conv") else stacks)
        if left.is_one_hot and len(right.shape) == 2:
            self._look_up(right, left, scope)

    def _look_up(self, table: Value, ids: Value, scope: Scope) -> None:
        if ids.inputs and not (table.is_deep or ids.is_deep):
            self.lookups.append(prod(ids.shape[:-1]) * ids.shards * scope.turns)

    def _result(self, equation: Any, variable: Any, operands: list[Value], scope: Scope) -> Value:
        name, is_forward = equation.primitive.name, scope.part is Part.FORWARD
        value = Value(_shape(variable), made_by=name, in_model=is_forward)
        for each in operands:
            value.inputs |= each.inputs
            value.shards = max(value.shards, each.shards)
            value.in_model |= each.in_model
            value.is_gradient |= each.is_gradient
            value.rows |= each.rows if each.in_model or not is_forward else {rows_of(each)}
        for each in operands[:1] if name in flops.PRODUCTS else operands:
            if each.shape[:1] == value.shape[:1] and not _moves_rows(equation):
                value.leads |= each.leads
        if scope.part is not Part.OUTSIDE:
            value.is_gradient = scope.part is Part.BACKWARD
        if is_forward and rows_of(value) in value.rows:
            self.votes[rows_of(value)] += 1
        if name in _KEEP_MEANING:
            value.is_one_hot, value.constant = operands[0].is_one_hot, operands[0].constant
        value.is_one_hot |= name == "eq"
        if is_float(variable) and not value.is_gradient:
            losses.follow(value, equation, operands, is_forward=is_forward)
        if scope.part is Part.OUTSIDE and not value.shape and roots.is_repeated_by(equation):
            value.is_gradient = False  # though the weights may be the updated ones
            value.is_smooth, value.is_reduced, value.nearness = True, True, roots.PART
        return value


def _within(scope: Scope, equation: Any) -> Scope:
    """The outermost transformation decides, since a loss may contain a gradient."""
    names = str(equation.source_info.name_stack)
    if scope.part is not Part.OUTSIDE or not (mark := _MARK.search(names)):
        part = scope.part
    else:
        part = Part.FORWARD if mark[1] == "jvp" else Part.BACKWARD
    if part is Part.BACKWARD and "rematted_computation" in names:
        part = Part.REPEATED
    return scope._replace(part=part, is_mapped=scope.is_mapped or "vmap(" in names)


def _moves_rows(equation: Any) -> bool:
    order = equation.params.get("broadcast_dimensions") or equation.params.get("permutation")
    return bool(order and order[0]) or equation.primitive.name == "gather"


def _is_in_multi_steps(equation: Any) -> bool:
    frame = user_frame(equation.source_info.traceback)
    return frame is not None and frame.file_name.endswith("optax/transforms/_accumulation.py")


def _signature(code: Any) -> tuple[list[Shape], list[Shape]]:
    return [*map(_shape, code.invars)], [*map(_shape, code.outvars)]


def _shape(variable: Any) -> Shape:
    return getattr(variable.aval, "shape", ())


def _alike(outer: Any, inner: Any) -> int:
    return sum(_shape(a) == _shape(b) for a, b in zip(outer, inner, strict=True))


def _ratio(whole: Shape, part: Shape) -> int:
    return whole[0] // part[0] if part and part[0] else 1


def _number(literal: Any) -> float | None:
    return float(literal.val) if literal.aval.dtype.kind in "iuf" else None
