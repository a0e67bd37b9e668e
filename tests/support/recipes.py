"""For the recipes that run in a Python environment of their own."""

import contextlib
import os

from tests.support import ROOT, missing


@contextlib.contextmanager
def on_loopback_only(recipe, folder, monkeypatch, *path):
    """The start of the recipe's command. The block fails if a Python that it started tried to reach further."""
    if not (python := ROOT / f".venv-{recipe}" / "bin" / "python").exists():
        missing(f"run `make .venv-{recipe}/installed`")
    (refused := folder / "refused").touch()
    monkeypatch.setenv("REFUSED", str(refused))
    path = os.pathsep.join(map(str, [ROOT / "tests" / "support" / "loopback_only", *path]))
    yield ["env", f"PYTHONPATH={path}", str(python), str(ROOT / "examples" / recipe / "play.py")]
    assert refused.read_text() == ""
