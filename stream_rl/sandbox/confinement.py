"""What a sandboxed interpreter does to itself before it runs a model's code. None of it can be undone."""

import contextlib
import ctypes
import os
import resource
import signal
import struct
import sys
from collections.abc import Mapping

Instruction = tuple[int, int, int, int]

# Each system call's number on x86-64 and on aarch64, or None where the machine has no such call.
_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_CLONE, _CLONE3, _PRLIMIT = (56, 220), (435, 435), (302, 261)
_SIGNALLING = {"kill": (62, 129), "tgkill": (234, 131), "rt_sigqueueinfo": (129, 138), "rt_tgsigqueueinfo": (297, 240)}
_REFUSED = {
    "fork": (57, None),
    "vfork": (58, None),
    # These would take the process out of the group that is killed at the end.
    "setpgid": (109, 154),
    "setsid": (112, 157),
    # These reach into other processes.
    "tkill": (200, 130),
    "pidfd_send_signal": (424, 424),
    "pidfd_getfd": (438, 438),
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "perf_event_open": (298, 241),
    # The kernel's keyrings hold the user's credentials.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
}
_CONNECTING = {"socket": (41, 198), "io_uring_setup": (425, 425)}
_CHANGING_ATTRIBUTES = {
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "chown": (92, None),
    "fchown": (93, 55),
    "lchown": (94, None),
    "fchownat": (260, 54),
    "utime": (132, None),
    "utimes": (235, None),
    "futimesat": (261, None),
    "utimensat": (280, 88),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "setxattrat": (463, 463),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
    "removexattrat": (466, 466),
}
_TRUNCATING = {"truncate": (76, 45), "openat2": (437, 437)}
_OPENING = {1: (2, None), 2: (257, 56)}
"""`open` and `openat`, by the place of their flags among the arguments."""
_SOCKETPAIR = (53, 199)
_LOAD, _AND, _IF_EQUAL, _IF_BITS = 0x20, 0x54, 0x15, 0x45
_ALLOW, _REFUSE, _NOT_IMPLEMENTED, _SKIP = ((0x06, 0, 0, one) for one in (0x7FFF0000, 0x50001, 0x50026, 0x50000))
_SET_DUMPABLE, _GET_SECCOMP, _SET_SECCOMP, _NO_NEW_PRIVILEGES = 4, 21, 22, 38
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446

_libc = ctypes.CDLL(None, use_errno=True)


def limit(seconds: float, memory_mb: int, may_signal: int | None = None) -> None:
    """Bound this process's time, memory and file size, and let it start no process and signal only `may_signal`."""
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: 64 << 20, resource.RLIMIT_AS: memory_mb << 20}
    if not _filter_system_calls(may_signal or os.getpid()):
        limits[resource.RLIMIT_NPROC] = 0
    for kind, most in limits.items():
        with contextlib.suppress(ValueError):  # the limit is lower already, or macOS has none for memory
            resource.setrlimit(kind, (most, most))
    signal.setitimer(signal.ITIMER_REAL, seconds)


def hide_this_process() -> None:
    """Close this process's memory, environment and descriptors to other processes of the same user."""
    if sys.platform == "linux":
        _call("prctl", _SET_DUMPABLE, 0, 0, 0, 0)


def drop_privileges() -> None:
    """Give up root's power over other processes, for good: no program that is run later gets it back."""
    if sys.platform != "linux":
        return
    _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    header, held = struct.pack("Ii", 0x20080522, 0), ctypes.create_string_buffer(24)
    _call("capget", header, held)
    # Root keeps the right to pass file permissions, because its Python may lie in another user's home folder.
    kept = struct.unpack("6I", held.raw)[0] & 0b10
    _call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))


def landlock_version() -> int:
    """The version of Landlock that the kernel offers, or 0 if it offers none."""
    if sys.platform != "linux":
        return 0
    return max(0, int(_libc.syscall(*map(ctypes.c_long, (_CREATE_RULESET, 0, 0, 1)))))


def restrict_files(readable: list[str], writable: list[str]) -> None:
    """With Landlock, refuse every path but these and what lies under them. That closes /proc too."""
    version = landlock_version()
    every_right = (1 << {1: 13, 2: 14}.get(version, 15)) - 1
    reading, rights_of_a_file, making_devices = 0b1101, 0b100_0000_0000_0111, 0b1000_0100_0000
    # From version 6, Landlock can also keep signals and abstract Unix sockets inside the sandbox.
    attributes = struct.pack("QQQ", every_right, 0, 0b11 if version >= 6 else 0)
    ruleset = _call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    for paths, rights in ((readable, reading), (writable, every_right & ~making_devices)):
        for path in filter(os.path.exists, paths):
            descriptor = os.open(path, os.O_PATH)
            allowed = rights if os.path.isdir(path) else rights & rights_of_a_file
            _call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, descriptor), 0)
            os.close(descriptor)
    _call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
    if can_filter() and not _install(_beyond_landlock(version)):
        raise OSError(ctypes.get_errno(), "the sandbox could not protect the attributes of files")


def _beyond_landlock(version: int) -> list[Instruction]:
    """Landlock guards no file's mode, owner or times, and before version 3 not its length.

    A filter cannot see which file is meant. So changes of attributes succeed and do nothing, since copying a file or
    clearing a folder makes them in passing.
    """
    rules = _refusing(_CHANGING_ATTRIBUTES, _SKIP)
    if version < 3:
        rules += _refusing(_TRUNCATING)
        for place, call in _OPENING.items():  # to truncate on opening, it must open for writing, which Landlock sees
            flags = (_LOAD, 0, 0, 16 + 8 * place)
            if (number := _own(call)) >= 0:
                rules += [(_IF_EQUAL, 0, 7, number), flags, (_IF_BITS, 0, 4, os.O_TRUNC), (_AND, 0, 0, os.O_ACCMODE)]
                rules += [(_IF_EQUAL, 2, 0, os.O_WRONLY), (_IF_EQUAL, 1, 0, os.O_RDWR), _REFUSE, _ALLOW]
    return rules


def close_network() -> None:
    """Refuse every socket but a connected pair, which asyncio needs. It does nothing where there is no seccomp."""
    if can_filter():
        second_argument, not_a_stream = (_LOAD, 0, 0, 24), 0b110
        pairs = [(_IF_EQUAL, 0, 3, _own(_SOCKETPAIR)), second_argument, (_IF_BITS, 0, 1, not_a_stream), _REFUSE]
        if not _install([*_refusing(_CONNECTING), *pairs]):
            raise OSError(ctypes.get_errno(), "the sandbox could not close the network")


def can_filter() -> bool:
    return sys.platform == "linux" and os.uname().machine in _ARCHITECTURES and _libc.prctl(_GET_SECCOMP) >= 0


def _filter_system_calls(may_signal: int) -> bool:
    """Install a seccomp filter, and say whether that worked. RLIMIT_NPROC would bar threads, and not bind root."""
    if not can_filter():
        return False
    first_argument, clone_thread = (_LOAD, 0, 0, 16), 0x10000
    # The flags of clone3 cannot be read here. When it is not implemented, libc falls back to clone.
    rules = [(_IF_EQUAL, 0, 1, _own(_CLONE3)), _NOT_IMPLEMENTED, *_refusing(_REFUSED)]
    rules += [(_IF_EQUAL, 0, 4, _own(_CLONE)), first_argument, (_IF_BITS, 1, 0, clone_thread), _REFUSE, _ALLOW]
    for call, target in [(_PRLIMIT, 0), *((call, may_signal) for call in _SIGNALLING.values())]:
        rules += [(_IF_EQUAL, 0, 4, _own(call)), first_argument, (_IF_EQUAL, 1, 0, target), _REFUSE, _ALLOW]
    return _install(rules)


def _own(numbers: tuple[int, int | None]) -> int:
    """A system call's number on this machine, or -1 if it has none."""
    return numbers[_ARCHITECTURES[os.uname().machine][0]] or -1


def _refusing(calls: Mapping[str, tuple[int, int | None]], verdict: Instruction = _REFUSE) -> list[Instruction]:
    return [step for call in map(_own, calls.values()) if call >= 0 for step in ((_IF_EQUAL, 0, 1, call), verdict)]


def _install(rules: list[Instruction]) -> bool:
    """The rules start with the call's number loaded, and what they do not decide is allowed."""
    architecture, x32_call = _ARCHITECTURES[os.uname().machine][1], 0x40000000
    start = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), _REFUSE]
    program = [*start, (_LOAD, 0, 0, 0), (_IF_BITS, 0, 1, x32_call), _REFUSE, *rules, _ALLOW]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    header, filter_mode = struct.pack("HP", len(program), ctypes.addressof(code)), 2
    return not _libc.prctl(_SET_SECCOMP, ctypes.c_long(filter_mode), header, None, None)


def _call(function: str, *arguments: object) -> int:
    """Call libc, and raise if it fails, so that code never runs with a protection silently missing."""
    result: int = getattr(_libc, function)(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"the sandbox's {function} failed: {os.strerror(ctypes.get_errno())}")
    return result
