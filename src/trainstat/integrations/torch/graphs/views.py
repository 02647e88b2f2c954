"""Measuring FX graphs, exported programs and TorchScript modules, without changing them."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from trainstat.integrations.torch.patching.private import tree_map

_OPERATIONS = ("call_function", "call_method", "call_module")


def view(graph: Any, inputs: Sequence[object] | None = None) -> "FxGraph | ScriptGraph":
    if isinstance(graph, torch.jit.ScriptModule):
        return ScriptGraph(graph)
    if isinstance(graph, torch.export.ExportedProgram):
        held = [*graph.state_dict.values(), *graph.constants.values()]
        signature = graph.graph_signature
        lifted = {spec.arg.name for spec in signature.input_specs if spec.target is not None}
        return FxGraph(graph.graph_module, graph.graph, None, held, lifted)
    if isinstance(graph, fx.GraphModule):
        return FxGraph(graph, graph.graph, inputs)
    if isinstance(graph, fx.Graph):
        return FxGraph(graph.owning_module or torch.nn.Module(), graph, inputs)
    raise TypeError(f"a {type(graph).__name__} is not an FX, exported or TorchScript graph")


def _bytes(values: Iterable[object]) -> int:
    tensors = {id(value): value for value in values if isinstance(value, torch.Tensor)}
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())


def _tensors_of(root: torch.nn.Module) -> Iterator[torch.Tensor]:
    yield from root.parameters()
    yield from root.buffers()
    for module in root.modules():
        yield from (value for value in vars(module).values() if isinstance(value, torch.Tensor))


class FxGraph:
    def __init__(
        self,
        module: torch.nn.Module,
        graph: fx.Graph,
        inputs: Sequence[object] | None,
        held: Iterable[object] = (),
        lifted: Iterable[str] = (),
    ) -> None:
        self._module, self._graph, self._inputs, self._held = module, graph, inputs, held
        self._lifted = lifted  # an exported program takes its weights as inputs
        self._run: _FakeRun | None = None

    def nodes(self) -> int:
        return len(self._graph.nodes)

    def activation_bytes(self) -> int:
        return self._fake_run().result_bytes

    def flops(self) -> int:
        return self._fake_run().flops

    def held_bytes(self) -> int:
        return _bytes([*_tensors_of(self._module), *self._held])

    def dead_nodes(self) -> int:
        return self.nodes() - len(self._live())

    def dropouts(self) -> int:
        return sum(
            isinstance(self._module.get_submodule(node.target), torch.nn.modules.dropout._DropoutNd)
            if node.op == "call_module"
            else node.op in _OPERATIONS and "dropout" in getattr(node.target, "__name__", "")
            for node in self._graph.nodes
        )

    def constant_operations(self) -> int:
        constants: set[fx.Node] = set()
        for node in self._graph.nodes:
            derived = node.op in _OPERATIONS and constants.issuperset(node.all_input_nodes)
            if derived or node.op == "get_attr" or node.name in self._lifted:
                constants.add(node)
        return sum(node.op in _OPERATIONS for node in constants & self._live())

    def _live(self) -> set[fx.Node]:
        live: set[fx.Node] = set()
        for node in reversed(self._graph.nodes):
            if node.is_impure() or not live.isdisjoint(node.users):
                live.add(node)
        return live

    def _fake_run(self) -> "_FakeRun":
        self._run = self._run or _FakeRun(self._module, self._graph, self._inputs)
        return self._run


class _FakeRun(fx.Interpreter):
    """A run on tensors that have no data: it draws no random number and updates no buffer."""

    def __init__(
        self, module: torch.nn.Module, graph: fx.Graph, inputs: Sequence[object] | None
    ) -> None:
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch.utils.flop_counter import FlopCounterMode

        traced_shapes = inputs is None
        if inputs is None:
            placeholders = [node for node in graph.nodes if node.op == "placeholder"]
            inputs = [_example(node) for node in placeholders]
        counter = FlopCounterMode(display=False)
        with FakeTensorMode(allow_non_fake_inputs=True):
            fakes = {id(tensor): _fake(tensor) for tensor in _tensors_of(module)}
            inputs = tree_map(_fake, tuple(inputs))
            super().__init__(copy.deepcopy(module, fakes), graph=graph)
            self.result_bytes, self.extra_traceback = 0, False
            with torch.no_grad(), counter:
                self.run(*inputs, enable_io_processing=not traced_shapes)
        self.flops = counter.get_total_flops()

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        if n.op in _OPERATIONS and isinstance(result, torch.Tensor):
            self.result_bytes += _bytes([result])
        return result


def _example(placeholder: fx.Node) -> object:
    for key in ("val", "example_value"):  # from `torch.export`, and from `torch.compile`
        if key in placeholder.meta:
            return placeholder.meta[key]
    raise ValueError("the graph records no input shapes: pass example_inputs")


def _fake(value: Any) -> Any:
    """A stand-in of the same shape, for use under a fake mode. Dynamic sizes are as traced."""
    if isinstance(value, torch.SymInt):
        return value.node.hint
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided:
        raise ValueError(f"a {value.layout} tensor has no size that its shape gives")
    shape, strides = [*map(_fake, value.shape)], [*map(_fake, value.stride())]
    return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)


class ScriptGraph:
    """A TorchScript module with its calls inlined, as they are in a frozen one."""

    def __init__(self, module: Any) -> None:
        self._module, self._graph = module, module.inlined_graph

    def nodes(self) -> int:
        return len(list(self._graph.nodes()))

    def activation_bytes(self) -> int:
        raise TypeError("a TorchScript graph has no shapes")

    flops = activation_bytes

    def held_bytes(self) -> int:
        outputs = [node.output() for node in self._graph.findAllNodes("prim::Constant")]
        constants = [
            output.toIValue() for output in outputs if output.type().kind() == "TensorType"
        ]
        return _bytes([*self._module.state_dict(keep_vars=True).values(), *constants])

    def dead_nodes(self) -> int:
        return self.nodes() - len(list(self._live().nodes()))

    def dropouts(self) -> int:
        def drops(node: Any) -> bool:
            inner = (each for block in node.blocks() for each in block.nodes())
            return "dropout" in node.kind() or any(map(drops, inner))

        return sum(map(drops, self._graph.nodes()))

    def constant_operations(self) -> int:
        graph = self._live()
        constants, count = {next(graph.inputs()).unique()}, 0  # the first input is the module
        for node in graph.nodes():
            inputs = {value.unique() for value in node.inputs()}
            if inputs <= constants and not any(True for _ in node.blocks()):
                constants.update(value.unique() for value in node.outputs())
                count += node.kind().startswith("aten::")
        return count

    def _live(self) -> Any:
        graph = self._graph.copy()
        torch._C._jit_pass_dce(graph)
        return graph
