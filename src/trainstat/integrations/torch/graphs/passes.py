"""Running a user's graph pass, and recording what it did."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from trainstat import catalog
from trainstat.adapters import recorded
from trainstat.integrations.torch.graphs import views
from trainstat.model.labels import as_label
from trainstat.model.values import Changes
from trainstat.registry import Registry, store_of
from trainstat.runtime import clock, config

Graph = TypeVar("Graph")
Result = TypeVar("Result")


def optimize(
    graph_pass: Callable[[Graph], Result],
    graph: Graph,
    example_inputs: Sequence[object] | None = None,
    *,
    name: str = "default",
    registry: Registry | None = None,
) -> Result:
    """Return `graph_pass(graph)`, and record the graph's nodes, activation bytes and FLOPs.

    `graph` is an FX graph or module, or an exported program. The pass may return a new one or
    work in place. `example_inputs` gives the input shapes to a graph that does not record them.
    """
    if isinstance(example_inputs, torch.Tensor):
        example_inputs = (example_inputs,)
    run = _Run("optimize", name, registry, example_inputs)
    result = run.measure(graph_pass, graph, "nodes", "activation_bytes", "flops")
    sizes = recorded.graph_sizes(run.both("nodes"), run.both("activation_bytes"), run.both("flops"))
    # Fused chains stay absent: only the pass knows them.
    run.record({catalog.OPT_RUNS: 1, catalog.OPT_DURATION: [run.seconds], **sizes})
    return result


def freeze(
    freezer: Callable[[Graph], Result],
    graph: Graph,
    *,
    name: str = "default",
    registry: Registry | None = None,
) -> Result:
    """Return `freezer(graph)`, and record what it folded and removed.

    `graph` is a TorchScript module, an FX graph or module, or an exported program.
    """
    run = _Run("freeze", name, registry, None)
    result = run.measure(
        freezer, graph, "nodes", "constant_operations", "dropouts", "dead_nodes", "held_bytes"
    )
    before, after = run.both("nodes")
    run.record(
        {
            catalog.FREEZE_RUNS: 1,
            catalog.FREEZE_NODES_BEFORE: before,
            catalog.FREEZE_NODES_AFTER: after,
            catalog.FREEZE_NODE_REDUCTION: recorded.reduction(before, after),
            catalog.FREEZE_FOLDED: run.fall("constant_operations"),
            catalog.FREEZE_TRAINING_OPS: run.fall("dropouts"),
            catalog.FREEZE_DEAD_NODES: run.fall("dead_nodes"),
            catalog.FREEZE_SAVINGS: run.fall("held_bytes"),
        }
    )
    return result


class _Run:
    def __init__(
        self, caller: str, name: str, registry: Registry | None, inputs: Sequence[object] | None
    ) -> None:
        self._caller, self._inputs = caller, inputs
        self._name, self._store = as_label(name, "name"), store_of(registry)
        self._enabled = not config.disabled()

    def measure(self, action: Callable[[Graph], Result], graph: Graph, *measures: str) -> Result:
        if not callable(action):
            raise TypeError(f"{self._caller}() takes a function first, and then the graph")
        self._before = self._survey(graph, measures)
        started = clock.monotonic()
        result = action(graph)
        self.seconds = clock.monotonic() - started
        in_place = result is None or isinstance(result, int)  # a flag or a count of changes
        self._after = self._survey(graph if in_place else _unpacked(result), measures)
        return result

    def both(self, measure: str) -> tuple[int | None, int | None]:
        """The measure before and after the pass, each None if it could not be taken."""
        return self._before.get(measure), self._after.get(measure)

    def fall(self, measure: str) -> int | None:
        before, after = self.both(measure)
        return None if before is None or after is None else max(before - after, 0)

    def record(self, changes: Changes) -> None:
        if self._enabled:
            self._store.update(self._name, changes)

    def _survey(self, graph: object, measures: Sequence[str]) -> dict[str, int]:
        found: dict[str, int] = {}
        view = None
        for measure in measures if self._enabled else ():
            try:
                view = view or views.view(graph, self._inputs)
                found[measure] = getattr(view, measure)()
            except Exception as error:  # noqa: BLE001 (any operation of the user's graph)
                message = (
                    f"{self._caller}() cannot measure the {measure.replace('_', ' ')} of "
                    f"{self._name!r}: {error!r}"
                )
                self._store.faults.report("integration", message, (self._caller, self._name))
        return found


def _unpacked(result: Any) -> object:
    """The graph in a pass's result, which may be a `PassResult`."""
    return getattr(result, "graph_module", result) if isinstance(result, tuple) else result
