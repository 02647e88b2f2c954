"""A version of PyTorch that lacks a private name costs some metrics, and never the job."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

from trainstat.integrations.torch.patching import private

# What is still measured without each name.
KEPT = {
    "_C._parse_dispatch_key": {"samples", "forward"},
    "_C._dispatch_tls_set_dispatch_key_included": {"samples", "forward"},
    "autograd._get_sequence_nr": {"samples", "forward"},
    "utils._pytree.tree_leaves": {"samples", "forward"},
    "_C._are_functorch_transforms_active": {"samples", "flops"},
    "_C._current_graph_task_id": {"samples"},
    "_C._len_torch_dispatch_stack": {"samples"},
    "_C._get_tracing_state": {"samples"},
}

# PyTorch needs these names itself, so each is gone only while trainstat is imported.
JOB = """
import json, logging, operator, os, sys
import torch, torch._dynamo
from prometheus_client import CollectorRegistry

def train(loader=lambda batches: batches, instrument=lambda model: model):
    torch.manual_seed(0)
    model = instrument(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    double = torch.compile(lambda x: 2 * x, backend="eager")
    for x in loader(torch.utils.data.DataLoader(torch.randn(80, 4), 4)):
        optimizer.zero_grad()
        (loss := double(model(x)).square().mean()).backward()
        optimizer.step()
    return loss.item()

def without(path):
    outer, _, name = path.rpartition(".")
    owner = operator.attrgetter(outer)(torch)
    hidden = getattr(owner, name)
    delattr(owner, name)
    import trainstat
    from trainstat.integrations.torch import instrument
    setattr(owner, name, hidden)
    said = []
    logging.getLogger("trainstat").addFilter(lambda record: said.append(record.getMessage()))
    loss = train(trainstat.track, instrument)
    (registry := CollectorRegistry()).register(trainstat.Collector())
    return loss, {x.name: x.value for family in registry.collect() for x in family.samples}, said

torch.set_num_threads(1)
for path in sys.argv[1:]:
    if not os.fork():
        print(json.dumps(without(path)), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
print(json.dumps(train()))
"""
RIGHT = {
    "samples": ("trainstat_training_samples_total", 80),
    "forward": ("trainstat_training_forward_duration_seconds_count", 20),
    "flops": ("trainstat_training_flops_total", 80 * (8 + 8)),  # forward, and the weights' gradient
}


def test_the_job_is_the_same_and_is_told_of_what_is_lost():
    done = subprocess.run([sys.executable, "-c", JOB, *KEPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *measured, bare = map(json.loads, done.stdout.splitlines())
    for path, (loss, values, said) in zip(KEPT, measured, strict=True):
        assert loss == bare, path
        for key, (metric, right) in RIGHT.items():
            assert values.get(metric) == (right if key in KEPT[path] else None), (path, key)
        name = "dispatch key" if "_dispatch_key" in path else path
        assert any(name in line for line in said), (path, said)


def at_import(node):
    """The nodes that run when their module is imported."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.Lambda | ast.Try):
            yield child
            yield from at_import(child)


def test_no_import_rests_on_a_private_name():
    found = [
        f"{file.name}: {ast.unparse(node)}"
        for file in Path(private.__file__).parents[2].rglob("*.py")
        for node in at_import(ast.parse(file.read_text()))
        if isinstance(node, ast.Attribute | ast.ImportFrom)
        and re.match(r"(from )?(torch|nn|_native)\b.*[. ]_(?!C(,|$))", ast.unparse(node))
    ]
    assert found == []
