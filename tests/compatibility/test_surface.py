"""Programs written against a release keep working. A line of golden/surface.txt is never changed or taken out."""

from tests.support import ROOT
from tests.support.surface import surface

PROMISED = set((ROOT / "tests" / "golden" / "surface.txt").read_text().splitlines())


def test_all_that_was_promised_is_still_there():
    assert sorted(PROMISED - surface()) == []


def test_nothing_becomes_public_by_accident():
    """What is meant to be public gets its lines in the file, and is promised from the next release on."""
    assert sorted(surface() - PROMISED) == []
