import platform
import subprocess
import sys

import pytest

SCRIPT = """
import threading
import psutil
from stream_rl.cpu.allocator import keep_freed_memory, return_freed_memory

def held():
    return psutil.Process().memory_info().rss // 2**20

keep_freed_memory()
before = held()
thread = threading.Thread(target=lambda: len(b"x" * (200 * 2**20 + before)))
thread.start()
thread.join()
kept = held() - before
return_freed_memory()
print(kept, held() - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it sets glibc's allocator")
def test_memory_that_a_thread_freed_is_kept_until_it_is_returned():
    kept, left = map(int, subprocess.check_output([sys.executable, "-c", SCRIPT]).split())
    assert kept >= 195 and left < 20
