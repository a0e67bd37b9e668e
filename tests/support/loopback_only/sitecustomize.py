"""With this folder on its path, a Python refuses to go beyond loopback or to install packages, and notes each try."""

import os
import sys


def refuse(what):
    with open(os.environ["REFUSED"], "a") as file:
        print(what, file=file)
    raise PermissionError(what)


def watch(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event == "subprocess.Popen" and "uv sync" in str(arguments[1]):
        return refuse("uv sync")
    else:
        return None
    return None if host in ("127.0.0.1", b"127.0.0.1", "::1", "localhost") else refuse(f"{event} {host}")


sys.addaudithook(watch)
