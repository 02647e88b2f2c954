"""The FLOPs of a compiled graph, read from the graph as Dynamo hands it to the backend.

That is before any kernel is fused or any activation recomputed, and it happens with warm caches
too. Nothing is run, and sizes are read as plain symbols, so that no guard is added.
"""

import functools
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_arg

from trainstat.integrations.torch.flops import hidden, passes
from trainstat.integrations.torch.flops.formulas import FUNCTIONS, Cost, Operand
from trainstat.integrations.torch.flops.memory import MAX_SIGNATURES
from trainstat.integrations.torch.flops.watch import here, kind_of
from trainstat.integrations.torch.patching.private import tree_leaves, tree_map
from trainstat.integrations.torch.patching.probe import Probe
from trainstat.integrations.torch.patching.probes import declare
from trainstat.runtime import process
from trainstat.tracking.threads import serials

_BRANCHING = ("cond", "while_loop", "scan", "associative_scan", "map_impl")
_OWN_MODULES = ("torch", "_operator", "builtins", "math", "einops")


class Uncountable(Exception):
    pass


class Graph:
    """Keeps numbers and symbols alone, since a graph's values may hold real tensors."""

    def __init__(self, module: Any) -> None:
        self.serial, self.why = next(serials), ""
        self.cost = functools.lru_cache(MAX_SIGNATURES)(self._cost)
        self.kind = torch.float32, False
        self.weight: int | None = None  # the position of the first argument that is one
        self._symbols: dict[Any, tuple[int, int | None]] = {}  # an argument, and its dimension
        self._kinds: Counter[tuple[torch.dtype, bool]] = Counter()
        try:
            with torch._C.DisableTorchFunction():
                self._formulas = self._count(module)
                self._find_inputs(module)
            self.kind = max(self._kinds, key=self._kinds.__getitem__, default=self.kind)
        except Exception as error:  # noqa: BLE001 (also an operator whose arguments have changed)
            process.raise_if_from_signal_handler(error)
            what = error if isinstance(error, Uncountable) else repr(error)
            self.why, self._formulas = f"a compiled graph cannot be counted: {what}", (0, 0)
        self.multiplies = bool(self.why) or self._formulas[0] != 0

    def sizes(self, args: Any) -> tuple[int, ...]:
        places = self._symbols.values()
        return tuple([args[at] if axis is None else args[at].shape[axis] for at, axis in places])

    def _cost(self, sizes: tuple[int, ...]) -> tuple[int, int]:
        values = dict(zip(self._symbols, sizes, strict=True))
        forward, backward = (x if type(x) is int else x.xreplace(values) for x in self._formulas)
        return int(forward), int(backward)

    def _find_inputs(self, module: Any) -> None:
        wanted = {x for formula in self._formulas for x in getattr(formula, "free_symbols", ())}
        for index, node in enumerate(x for x in module.graph.nodes if x.op == "placeholder"):
            if isinstance(_value(node), torch.nn.Parameter) and self.weight is None:
                self.weight = index
            value = _plain(_value(node))
            sizes: Any = enumerate(value.shape) if isinstance(value, Operand) else [(None, value)]
            for axis, size in sizes:
                if getattr(size, "is_Symbol", False) and size in wanted:
                    self._symbols.setdefault(size, (index, axis))
        if wanted - self._symbols.keys():
            raise Uncountable("the size of a product depends on the data")

    def _count(self, module: Any) -> Cost:
        forward = backward = 0
        cut_off: set[Any] = set()  # the nodes that no gradient reaches
        for node in reversed(module.graph.nodes):
            tensors = _tensors(node)
            is_constant = tensors and not any(x.requires_grad for x in tensors)
            if is_constant or (node.users and node.users.keys() <= cut_off):
                cut_off.add(node)
            if node.op.startswith("call"):
                cost = self._count_call(module, node)
                forward, backward = (
                    forward + cost[0],
                    backward + (0 if node in cut_off else cost[1]),
                )
        return forward, backward

    def _count_call(self, module: Any, node: Any) -> Cost:
        target, inputs = node.target, [x for each in node.all_input_nodes for x in _tensors(each)]
        if node.op == "call_module":
            raise Uncountable(f"torch {torch.__version__} does not trace into modules")
        packet = getattr(target, "overloadpacket", target)
        name = getattr(packet, "__name__", str(packet))
        origin = getattr(packet, "_qualified_op_name", None)
        is_own = (getattr(target, "__module__", None) or "torch").startswith(_OWN_MODULES)
        if not (hidden.KNOWN_NAMESPACES.match(origin) if origin else is_own) or "triton" in name:
            shapes = [_plain(x).shape for x in inputs if x.is_floating_point()]
            outputs = [_plain(x).shape for x in _tensors(node)] or shapes[-1:]
            if hidden.could_multiply(name, shapes, outputs):
                raise Uncountable(f"{origin or name} may hide matrix products")
        elif name in FUNCTIONS:
            if (formula := FUNCTIONS[name]) is None or any(x.is_nested for x in inputs):
                raise Uncountable(f"there is no formula for {name} on these tensors")
            args, kwargs = map_arg((node.args, node.kwargs), lambda x: tree_map(_plain, _value(x)))
            cost = formula(_plain(_tensors(node)[0]), *args, **kwargs)
            weight = cost[0] if type(cost[0]) is int else cost[0].as_coeff_Mul()[0]
            self._kinds[kind_of(name, inputs[0], _tensors(node))] += int(weight)
            return cost
        parts = [getattr(module, x.target) for x in node.all_input_nodes if x.op == "get_attr"]
        costs = [self._count(part) for part in parts if isinstance(part, torch.fx.GraphModule)]
        if name in _BRANCHING and any(cost[0] != 0 for cost in costs):
            raise Uncountable(f"the products in {name} depend on the data")
        if name == "autograd_function_apply":
            return costs[0][0], costs[1][0]
        return sum(cost[0] for cost in costs), sum(cost[1] for cost in costs)


def _value(node: Any) -> Any:
    return node.meta.get("example_value")


def _tensors(node: Any) -> list[Tensor]:
    return [x for x in tree_leaves(_value(node)) if isinstance(x, Tensor)]


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        shape = getattr(value, "_local_tensor", value).shape  # this rank's part of a DTensor
        return Operand(tuple(map(_plain, shape)), value.requires_grad)
    return value.node.expr if isinstance(value, torch.SymInt) else value


@declare("FLOPs of compiled graphs", "torch._dynamo.output_graph")
def _graphs(probe: Probe, module: Any) -> None:
    original = module.OutputGraph.call_user_compiler

    @functools.wraps(original)
    def compile_graph(self: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if not probe.on or self.export or getattr(self, "package", None):  # those are stored
            return original(self, module, *args, **kwargs)
        graph, compiled = Graph(module), original(self, module, *args, **kwargs)

        def run(*args: Any, **kwargs: Any) -> Any:
            if not probe.on or here.watch.graph:
                return compiled(*args, **kwargs)
            call = passes.graph_began(graph, args)
            try:
                return compiled(*args, **kwargs)
            finally:
                passes.graph_ended(call)

        return run

    probe.replace(module.OutputGraph, "call_user_compiler", compile_graph)
