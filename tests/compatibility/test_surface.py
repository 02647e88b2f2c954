"""What is released must keep working. The lists here may grow, and never lose or change a line."""

import importlib
import inspect
import re
from typing import get_args

import click
import msgspec
import pytest
import yaml

from tests.support import ROOT
from trainstat import catalog
from trainstat.cli import main
from trainstat.model.finding import Cause
from trainstat.model.phases import PHASES
from trainstat.model.status import Status
from trainstat.model.summary import Summary
from trainstat.outputs.http import HEALTH_PATH
from trainstat.outputs.routes import routes

MODULES = ["", ".integrations.torch", ".integrations.lightning", ".integrations.transformers"]
PINNED = ROOT / "tests/surface.txt"


def signature(function):
    shown = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in shown.parameters.values() if p.name != "self"]
    return str(shown.replace(parameters=bare, return_annotation=shown.empty))


def python_names():
    for module in (importlib.import_module(f"trainstat{suffix}") for suffix in MODULES):
        for name in module.__all__:
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            callable_by_users = callable(item) and name != "Exporter"  # `start` makes those
            yield path + (signature(item) if callable_by_users else "")
            if inspect.isclass(item) and module.__name__ == "trainstat":
                for member, value in vars(item).items():
                    if not member.startswith("_") and inspect.isfunction(value):
                        yield f"{path}.{member}{signature(value)}"
                    elif not member.startswith("_") and isinstance(value, property):
                        yield f"{path}.{member}"


def choices():
    for name, command in sorted(main.commands.items()):
        for option in command.params:
            if isinstance(option.type, click.Choice):
                yield from (f"trainstat {name} {option.opts[-1]} {c}" for c in option.type.choices)


def json_keys():
    """Those of `/status.json` and of the summary, by the kind of object that has them."""
    _, objects = msgspec.json.schema_components([Status, Summary])
    objects["End"] = objects.pop("ShownEnding")  # its name in the pinned list
    for name, schema in sorted(objects.items()):
        yield from (f"json {name}.{key}" for key in schema["properties"])


def surface():
    yield from python_names()
    for name, command in sorted(main.commands.items()):
        yield from (f"trainstat {name} {option.opts[-1]}" for option in command.params)
    source = "".join(file.read_text() for file in (ROOT / "src").rglob("*.py"))
    yield from sorted(set(re.findall(r'"(TRAINSTAT_[A-Z_]+)"', source)))
    for metric in catalog.METRICS.values():
        yield f"{metric.name} {metric.kind} {{{','.join(metric.labels)}}}"
    yield from (f"error kind {kind}" for kind in catalog.ERROR_KINDS | catalog.SERVER_ERROR_KINDS)
    groups = yaml.safe_load((ROOT / "deploy/prometheus/rules.yml").read_text())["groups"]
    for rule in (rule for group in groups for rule in group["rules"]):
        if not rule.get("record", "").startswith("trainstat:_"):
            yield f"alert {rule['alert']}" if "alert" in rule else f"record {rule['record']}"
    yield from sorted(f"dashboard {file.stem}" for file in ROOT.glob("grafana/dashboards/*.json"))
    yield from choices()
    yield from (f"route {path}" for path in (HEALTH_PATH, *routes(list, list, list)))
    yield from (f"phase {phase}" for phase in PHASES)
    yield from (f"cause {cause}" for cause in get_args(Cause))
    yield from json_keys()


@pytest.mark.full
def test_the_public_surface_is_the_pinned_one():
    assert list(surface()) == PINNED.read_text().splitlines()
