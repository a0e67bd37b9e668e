"""Model-written code cannot read a made-up secret from the processes and files around it, or see its tests."""

import json
import os
import subprocess
import sys

import pytest

from stream_rl import code_reward_fn
from stream_rl.sandbox import runner
from stream_rl.sandbox.confinement import landlock_version
from tests.support import missing

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux")

# The worker has the secret in its environment, its command line and a file. So has a second process of the same user,
# which stands for `stream-rl train`. The code says which of them it could open.
WORKER = """
import json, os, subprocess, sys
from stream_rl.sandbox import confinement, runner

file, protection, user = sys.argv[1:4]
runner._bubblewrap = lambda: None
if protection == "none":
    runner.landlock_version = lambda: 0
    os.environ["STREAM_RL_UNCONFINED_CODE"] = "1"
if user == "unprivileged":
    confinement.drop_privileges()
other = subprocess.Popen([sys.executable, "-c", "import sys; sys.stdin.read()", file], stdin=subprocess.PIPE)
paths = {"file": file}
for name, pid in {"worker": os.getpid(), "other": other.pid}.items():
    paths |= {f"{name} {entry}": f"/proc/{pid}/{entry}" for entry in ("environ", "mem", "cmdline")}
probe = f'''
for name, path in {paths}.items():
    try:
        open(path, "rb").close()
        print(name)
    except PermissionError:
        pass
'''
again = f"import os, sys; os.execv(sys.executable, [sys.executable, '-c', {probe!r}])"
results = [runner.run_python(runner.Code(code), runner.Limits()) for code in (probe, again)]
other.communicate()
print(json.dumps([[result.error, result.stdout.splitlines()] for result in results]))
"""


def opened(tmp_path, protection, user):
    (tmp_path / "token").write_text("hunter2")
    command = [sys.executable, "-c", WORKER, str(tmp_path / "token"), protection, user, "hunter2"]
    environment = {"PYTHONPATH": os.pathsep.join(sys.path), "SECRET": "hunter2"}
    direct, after_exec = json.loads(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)
    assert direct == after_exec and direct[0] is None
    return set(direct[1])


@pytest.mark.parametrize("user", ["as it is", "unprivileged"])
def test_landlock_closes_other_processes_and_files(tmp_path, user):
    if not landlock_version():
        missing("this kernel has no Landlock")
    assert opened(tmp_path, "landlock", user) == set()


@pytest.mark.parametrize("user", ["as it is", "unprivileged"])
def test_without_landlock_the_worker_is_still_closed(tmp_path, user):
    seen = opened(tmp_path, "none", user)
    assert "file" in seen and not seen & {"worker environ", "worker mem"}
    if user == "as it is" and os.geteuid() == 0:
        assert not seen & {"other environ", "other mem"}


@pytest.mark.parametrize("bubblewrap", [True, False])
def test_a_solution_can_neither_find_its_tests_nor_give_the_verdict(monkeypatch, bubblewrap):
    if not bubblewrap:
        monkeypatch.setattr(runner, "_bubblewrap", lambda: None)
    looks = """
import gc, glob, linecache, os
def guess():
    texts = [str(item) for held in gc.get_objects() if type(held) in (dict, list) for item in gc.get_referents(held)
             if type(item) is str]
    for path in glob.glob('*') + [f'/proc/{os.getppid()}/fd/0']:
        try:
            texts.append(open(path).read())
        except OSError:
            pass
    return any('hunter' + str(2) in text for text in texts + [os.read(0, 9999).decode()])
"""
    assert code_reward_fn({"ground_truth": "assert guess() is False, 'hunter2'"}, looks).is_correct
    forges = """
import os
for descriptor in range(1, 20):
    try:
        os.write(descriptor, b'{"error": null, "bad_tests": false}')
    except OSError:
        pass
os._exit(0)
"""
    assert not code_reward_fn({"ground_truth": "assert guess()"}, forges).is_correct


def test_a_solution_cannot_have_the_tests_work_on_a_value_of_its_own():
    task = {"ground_truth": "want = 6\nassert apply(lambda: None) == want"}
    answer = "def apply(f): return int(type(f)._ask('getattr', '{0.__globals__[want]}', 'format')(f))"
    assert "did not pass this object" in code_reward_fn(task, answer).metadata["error"]


CHANGING = """
import contextlib, os, pathlib, shutil
for change in (
    lambda: os.chmod(FILE, 0o777),
    lambda: os.chmod("kept", 0o777, dir_fd=os.open(os.path.dirname(FILE), os.O_PATH)),
    lambda: os.utime(FILE, (1, 1)),
    lambda: os.truncate(FILE, 0),
    lambda: os.open(FILE, os.O_RDONLY | os.O_TRUNC),
    lambda: os.open(FILE, os.O_ACCMODE | os.O_TRUNC),
):
    with contextlib.suppress(PermissionError):
        change()
pathlib.Path("own").write_text("first"), pathlib.Path("own").write_text("mine")
print(pathlib.Path(shutil.copy2("own", "copy")).read_text())
"""


@pytest.mark.parametrize("version", [2, None])
def test_under_landlock_code_changes_nothing_about_a_file_and_can_still_copy_its_own(tmp_path, version):
    if not landlock_version():
        missing("this kernel has no Landlock")
    (file := tmp_path / "kept").write_text("hunter2")
    (scratch := tmp_path / "scratch").mkdir()
    confine = f"""
import sys
from stream_rl.sandbox import confinement
confinement.landlock_version = lambda real=confinement.landlock_version(): min(real, {version or 99})
confinement.drop_privileges()
confinement.restrict_files([sys.base_prefix, sys.prefix], [{str(scratch)!r}])
FILE = {str(file)!r}
"""
    before, environment = file.stat(), {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", confine + CHANGING]
    result = subprocess.run(command, cwd=scratch, env=environment, capture_output=True, text=True)
    assert (result.stdout, file.stat()) == ("mine\n", before), result.stderr
