"""`make mutants` takes minutes. This says at once when a change to the source has made a mutation stale."""

import pytest
from hunt import PACKAGE
from mutations import MUTATIONS, Edit, StaleMutationError, plant


@pytest.mark.parametrize("name", MUTATIONS)
def test_each_mutation_still_applies(name):
    assert all(text != path.read_text() for path, text in plant(name, PACKAGE).items())


def test_a_stale_mutation_is_named(monkeypatch):
    monkeypatch.setitem(MUTATIONS, "stale", [Edit("errors.py", "no such text", "")])
    with pytest.raises(StaleMutationError, match="'stale' no longer applies"):
        plant("stale", PACKAGE)
