"""The `stream-rl` command."""

import io
import sys

from stream_rl.cli.commands import app
from stream_rl.cpu.allocator import keep_freed_memory


def main() -> None:
    keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):  # tasks and replies may hold what the locale cannot print
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="stream-rl")
