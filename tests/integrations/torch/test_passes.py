import copy

import pytest
import torch
from torch import fx, nn
from torch.fx.experimental.const_fold import split_const_subgraphs
from torch.fx.passes.infra.pass_base import PassResult

from tests.support.scrape import collect
from trainstat.integrations.torch import freeze, optimize

X = torch.ones(5, 4)
# The nodes are x, used, unused, relu and the output. Each layer multiplies 5 rows by its weights.
BEFORE = {"nodes": 5, "bytes": 4 * 5 * (8 + 16 + 8), "flops": 2 * 5 * 4 * (8 + 16)}
AFTER = {"nodes": 4, "bytes": 4 * 5 * (8 + 8), "flops": 2 * 5 * 4 * 8}


class Wasteful(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = nn.Linear(4, 8), nn.Linear(4, 16)

    def forward(self, x):
        self.unused(x)
        return self.used(x).relu()


def sizes(when):
    scrape = collect()
    return {
        "nodes": scrape.value(f"optimization_nodes_{when}"),
        "bytes": scrape.value(f"optimization_memory_{when}_bytes"),
        "flops": scrape.value(f"optimization_compute_cost_{when}"),
    }


def prune(module):
    module.graph.eliminate_dead_code()
    return module


PASSES = {
    "a new graph": lambda module: prune(copy.deepcopy(module)),
    "the same graph": prune,
    "nothing": lambda module: prune(module) and None,
    "a flag": lambda module: module.graph.eliminate_dead_code(),
    "a PassResult": lambda module: PassResult(prune(copy.deepcopy(module)), True),
}


class TestOptimize:
    @pytest.mark.parametrize("returns", PASSES)
    def test_measures_a_pass_and_returns_its_result(self, returns, now):
        results = []

        def graph_pass(module):
            now.seconds += 0.5
            results.append(PASSES[returns](module))
            return results[0]

        assert optimize(graph_pass, fx.symbolic_trace(Wasteful()), (X,)) is results[0]
        assert (sizes("before"), sizes("after")) == (BEFORE, AFTER)
        scrape = collect()
        assert scrape.value("optimization_node_reduction_ratio") == 1 / 5
        assert scrape.value("optimization_duration_seconds_sum") == 0.5
        assert scrape.value("optimization_runs_total") == 1
        assert scrape.value("optimization_fused_chains_total") is None

    def test_measures_a_bare_graph(self):
        module = fx.symbolic_trace(Wasteful())
        assert optimize(fx.Graph.eliminate_dead_code, module.graph, X) is True
        assert (sizes("before"), sizes("after")) == (BEFORE, AFTER)

    @pytest.mark.parametrize("dynamic", [None, ({0: torch.export.Dim("rows")},)])
    def test_an_exported_program_brings_its_own_shapes(self, dynamic, warnings):
        program = torch.export.export(Wasteful(), (X,), dynamic_shapes=dynamic)
        nodes = len(program.graph.nodes)
        optimize(prune, program)
        assert sizes("before") == {**BEFORE, "nodes": nodes}
        assert sizes("after") == {**AFTER, "nodes": nodes - 1}
        assert not warnings()

    def test_measuring_draws_no_random_number_and_updates_no_buffer(self):
        module = fx.symbolic_trace(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()))
        state, random = copy.deepcopy(module.state_dict()), torch.get_rng_state()
        optimize(prune, module, (X,))
        assert sizes("after") == {"nodes": 4, "bytes": 2 * 4 * 5 * 4, "flops": 0}
        assert torch.equal(torch.get_rng_state(), random)
        torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)

    @pytest.mark.parametrize("inputs", [None, (torch.ones(3),), (X.to_sparse(),)])
    def test_bad_inputs_cost_bytes_and_flops_and_one_warning(self, inputs, warnings):
        optimize(prune, fx.symbolic_trace(Wasteful()), (X,))
        optimize(prune, fx.symbolic_trace(Wasteful()), inputs)
        assert sizes("after") == {"nodes": 4, "bytes": None, "flops": None}
        assert collect().value("optimization_memory_reduction_ratio") is None
        assert len(warnings()) == 1

    def test_a_pass_that_raises_is_not_recorded(self):
        with pytest.raises(ZeroDivisionError):
            optimize(lambda module: 1 / 0, fx.symbolic_trace(Wasteful()), (X,))
        assert collect().value("optimization_runs_total") is None

    def test_only_runs_the_pass_when_disabled(self, monkeypatch, warnings):
        monkeypatch.setenv("TRAINSTAT_DISABLED", "1")
        assert optimize(str, 1) == "1"
        monkeypatch.delenv("TRAINSTAT_DISABLED")
        assert not collect().samples + warnings()


class Foldable(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))
        self.drop = nn.Dropout()

    def forward(self, x):
        x.cos()
        return self.drop(x * (self.a + self.b).exp())


def frozen():
    scrape = collect()
    counters = "constants_folded", "training_ops_removed", "dead_nodes_removed"
    found = {name: scrape.value(f"freeze_{name}_total") for name in counters}
    gauges = "nodes_before", "nodes_after", "memory_savings_bytes"
    return found | {name: scrape.value(f"freeze_{name}") for name in gauges}


class TestFreeze:
    def test_measures_torchscript(self):
        script = torch.jit._script.script(Foldable().eval())
        result = freeze(torch.jit._freeze.freeze, script)
        assert torch.equal(result(X), script(X))
        assert frozen() == {
            "nodes_before": len(list(script.inlined_graph.nodes())),
            "nodes_after": 2,  # one constant and one product
            "constants_folded": 2,  # the sum and its exponential
            "training_ops_removed": 1,
            "dead_nodes_removed": 0,  # scripting has already dropped the cosine
            "memory_savings_bytes": 2 * 16 - 16,
        }

    def test_measures_fx(self):
        def by_hand(module):
            graph, root = fx.Graph(), nn.Module()
            root.register_buffer("scale", (module.a + module.b).exp().detach())
            graph.output(
                graph.call_function(torch.mul, (graph.placeholder("x"), graph.get_attr("scale")))
            )
            return fx.GraphModule(root, graph)

        freeze(by_hand, fx.symbolic_trace(Foldable().eval()))
        assert frozen() == {
            "nodes_before": 9,  # x, cos, a, b, sum, exp, product, dropout, output
            "nodes_after": 4,
            "constants_folded": 2,
            "training_ops_removed": 1,
            "dead_nodes_removed": 1,
            "memory_savings_bytes": 2 * 16 - 16,
        }

    def test_measures_an_exported_program(self):
        def fold(program):
            folded = split_const_subgraphs(prune(program.module()))
            folded.run_folding()
            return folded

        program = torch.export.export(Foldable().eval(), (X,))
        result = freeze(fold, program)
        found = frozen()
        assert found["nodes_before"] == len(program.graph.nodes)
        assert found["nodes_after"] == len(result.graph.nodes)
        assert (found["constants_folded"], found["training_ops_removed"]) == (2, 0)

    def test_a_module_without_a_graph_costs_the_comparison_and_one_warning(self, warnings):
        freeze(
            lambda module: torch.jit._freeze.freeze(torch.jit._script.script(module)),
            Foldable().eval(),
        )
        assert {name for name, value in frozen().items() if value is not None} == {"nodes_after"}
        assert collect().value("freeze_runs_total") == 1
        (warning,) = warnings()
        assert "Foldable is not" in warning
