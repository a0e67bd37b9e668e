"""Tries every generator of reasoning-gym with right and wrong answers, and prints a table in Markdown.

    python benchmarks/reasoning_gym_sweep.py [GENERATOR ...]

Each generator gets a process of its own, with a cap on its time and memory. Its tasks go through JSON and are graded by
stream-rl's verifier, with the refusals switched off. A finding needs reading, since some tasks have many right answers.

The right answer must earn 1, and nonsense must not. Other tasks' answers, and a task's own with other digits, must earn
what the library itself gives them. In version 0.1.25, six generators rightly accept some of those.
`polynomial_equations` and `power_function` take `1` for `1.0`. `graph_color`, `sokoban`, `rush_hour` and
`propositional_logic` have many solutions, and in the last a few tasks have premises that contradict each other.
"""

import collections
import contextlib
import io
import json
import multiprocessing
import multiprocessing.queues
import random
import re
import resource
import signal
import string
import sys
import warnings
from typing import Any

from reasoning_gym.factory import DATASETS
from reasoning_gym.games.rush_hour import Board

from stream_rl.data.reasoning_gym import new_generator, task_of
from stream_rl.data.tasks import encode_task
from stream_rl.rewards import reasoning_gym as grading

TASKS, CPU_SECONDS, MEMORY = 20, 60, 4 << 30
NONSENSE = ["", "I do not know", "0", "1", "-1", "424242", "[]", "{}", "[[0]]", "null", "nan", "inf", "1/0", "exit()"]
NONSENSE += ["(P ∧ ¬P)"]
SETTINGS = {"rush_hour": "max_moves=3"}  # so that a random walk solves it


def right_answer(name: str, entry: dict[str, Any]) -> str:
    """Some generators have many right answers and name none. All but two keep one in the metadata."""
    metadata = entry["metadata"]
    if name == "rush_hour":
        return random_walk(metadata["board_config"])
    if name == "boxnet":
        return box_plan(metadata["initial_state"])
    known = [entry["answer"], *map(metadata.get, ("possible_answer", "example_correct_answer", "example_answer"))]
    answer = next(one for one in known if one is not None)
    return answer if isinstance(answer, str) else json.dumps(answer)


def random_walk(layout: str) -> str:
    board, chance, moves = Board(layout), random.Random(0), []
    cars = string.ascii_uppercase[: len(set(layout) - set("ox"))]
    while not board.solved:
        moves.append(f"{chance.choice(cars)}{chance.choice('+-')}{chance.randint(1, 4)}")
        board.perform_moves(moves[-1])
    return " ".join(moves)


def box_plan(squares: dict[str, list[str]]) -> str:
    """Carry each box to a target of its colour, one square at a time."""
    items = [(item, [*map(float, square.split("_"))]) for square, held in squares.items() for item in held]
    plan = []
    for box, at in [one for one in items if one[0].startswith("box_")]:
        target, goal = items.pop([item for item, _ in items].index(box.replace("box_", "target_")))
        for axis in (0, 1):
            while at[axis] != goal[axis]:
                agent = f"Agent{at}"
                at[axis] += 1 if goal[axis] > at[axis] else -1
                plan.append({agent: f"move({box}, square{at})"})
        plan.append({f"Agent{at}": f"move({box}, {target})"})
    return json.dumps(plan)


def findings_for(name: str) -> list[str]:
    """Each fault that was seen, with the number of tasks that showed it and an example."""
    settings = SETTINGS.get(name, "")
    generator, verify = new_generator(name, settings, TASKS), grading.Verifier({name: settings})
    entries, found = list(generator), collections.defaultdict[str, dict[int, str]](dict)
    if [one["question"] for one in new_generator(name, settings, 3, 2**29)] == [one["question"] for one in entries[:3]]:
        found["another seed gives the same tasks"][0] = ""
    rights = [right_answer(name, entry).strip() for entry in entries]
    for number, (entry, right) in enumerate(zip(entries, rights, strict=True)):
        task = json.loads(encode_task(task_of(name, entry)))
        if (earned := verify(task, f"<answer>{right}</answer>").reward) < 1:
            found["the right answer earns less than 1"][number] = f"{right[:30]!r} earns {earned:.2g}"
        wrong = {
            "nonsense": NONSENSE,
            "another task's answer": [rights[number - back] for back in (1, 2, 3)],
            "an answer with other digits": [re.sub(r"\d", lambda digit: str((int(digit[0]) + 3) % 10), right)],
        }
        for kind, answer in [(key, one) for key in wrong for one in wrong[key] if one != right]:
            if not (earned := verify(task, f"<answer>{answer}</answer>").reward) < 1:
                found[f"{kind} earns 1"][number] = f"{answer[:30]!r} for {right[:30]!r}"
            elif kind != "nonsense":
                with contextlib.suppress(Exception):  # where the library raises, it has no score to compare with
                    if abs(generator.score_answer(answer, entry) - earned) > 1e-9:
                        found["the score is not the library's"][number] = repr(answer[:30])
    return [f"{fault} on {len(seen)} of {TASKS}: {next(iter(seen.values()))}" for fault, seen in found.items()]


def try_capped(name: str, results: "multiprocessing.queues.SimpleQueue[list[str]]") -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    warnings.simplefilter("ignore")
    grading.REFUSED.clear()
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            results.put(findings_for(name))
    except Exception as error:
        results.put([f"it raises {error!r:.120}"])


def main() -> None:
    context = multiprocessing.get_context("fork")
    print("| Generator | Refused | Findings |\n|---|---|---|", flush=True)
    for name in sys.argv[1:] or sorted(DATASETS):
        results = context.SimpleQueue()
        process = context.Process(target=try_capped, args=(name, results))
        process.start()
        process.join()
        findings = [f"it needs over {CPU_SECONDS} s, or crashes"] if results.empty() else results.get()
        print(f"| {name} | {'yes' if name in grading.REFUSED else ''} | {'; '.join(findings)} |", flush=True)


if __name__ == "__main__":
    main()
