"""The note in a rank's lock file, which servers of other releases read."""

import json

import pytest

from trainstat.model.identity import Launch
from trainstat.node import notes
from trainstat.node.notes import Note

NOTE = Note(launch=Launch("a run"))


@pytest.mark.parametrize(
    ("change", "expected"), [({}, NOTE), ({"new_field": 1}, NOTE), ({"version": 2}, Note())]
)
def test_a_note_is_read_only_if_it_is_of_version_1(tmp_path, change, expected):
    content = json.loads(notes.encode(NOTE))
    assert content["version"] == 1
    (path := tmp_path / "rank.lock").write_text(json.dumps(content | change))
    assert notes.read(path) == expected
