"""The files in `documents` are from the first code that wrote them, for a job that raised."""

import json
from pathlib import Path

import msgspec
import pytest

from trainstat.model.report import Report
from trainstat.model.status import Status
from trainstat.model.summary import Summary
from trainstat.node.notes import Note


def leaves(item, path=()):
    if not isinstance(item, dict | list):
        return {path: item}
    children = item.items() if isinstance(item, dict) else enumerate(item)
    return {at: leaf for key, child in children for at, leaf in leaves(child, (*path, key)).items()}


@pytest.mark.parametrize("kind", [Note, Report, Status, Summary])
def test_a_document_opens_whole(kind):
    stored = (Path(__file__).with_name("documents") / f"{kind.__name__.lower()}-1.json").read_text()
    opened = json.loads(msgspec.json.encode(msgspec.json.decode(stored, type=kind)))
    assert leaves(json.loads(stored)).items() <= leaves(opened).items()
