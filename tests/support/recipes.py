"""For the recipes that run in a Python environment of their own."""

import contextlib
import os
import select
import socket

from tests.support import ROOT, missing


@contextlib.contextmanager
def on_loopback_only(recipe, folder, monkeypatch, *path):
    """The start of the recipe's command. The block fails if a Python that it started tried to reach further."""
    if not (python := ROOT / f".venv-{recipe}" / "bin" / "python").exists():
        missing(f"run `make .venv-{recipe}/installed`")
    (refused := folder / "refused").touch()
    monkeypatch.setenv("REFUSED", str(refused))
    path = os.pathsep.join(map(str, [ROOT / "tests" / "support" / "loopback_only", *path]))
    # Native code, such as LiteLLM's downloader, passes Python's hooks. It does obey a proxy, which here never answers.
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        proxies = [f"{name}=http://127.0.0.1:{proxy.getsockname()[1]}" for name in ("HTTPS_PROXY", "https_proxy")]
        monkeypatch.setenv("no_proxy", "docker.io")  # Docker's client may sign in there to fetch a base image
        yield ["env", f"PYTHONPATH={path}", *proxies, str(python), str(ROOT / "examples" / recipe / "play.py")]
        assert not select.select([proxy], [], [], 0)[0], "something called the proxy"
    assert refused.read_text() == ""
