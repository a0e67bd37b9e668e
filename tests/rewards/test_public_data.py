"""The graders and the retriever on public data. `-s` shows the figures."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from stream_rl import LocalRetrievalTool, code_reward_fn, math_reward_fn
from tests.support import hotpotqa, public_rows


@pytest.mark.slow
def test_math500():
    rows = public_rows("math500/test.jsonl")
    others = [next(o for o in rows[i + 1 :] + rows if o["answer"] != row["answer"]) for i, row in enumerate(rows)]
    own = sum(math_reward_fn(row, row["solution"]).is_correct for row in rows)
    swapped = sum(math_reward_fn(other, row["solution"]).is_correct for row, other in zip(rows, others, strict=True))
    print(f"MATH-500: {own} own answers and {swapped} others accepted")
    assert len(rows) == 500 and own == 500 and swapped <= 1  # the one is "5" against "x=5"


@pytest.mark.slow
def test_humaneval():
    def passes(row, body):
        task = {"ground_truth": row["test"], "entry_point": row["entry_point"]}
        return code_reward_fn(task, f"Here:\n```python\n{row['prompt']}{body}\n```").is_correct

    rows = public_rows("humaneval/HumanEval.jsonl")
    with ThreadPoolExecutor(2) as pool:
        assert sum(pool.map(lambda row: passes(row, row["canonical_solution"]), rows)) == len(rows) == 164
        assert not any(pool.map(lambda row: passes(row, "    pass"), rows))
        always_equal = "    return type('Y', (), {'__eq__': lambda self, other: True})()"
        assert not any(pool.map(lambda row: passes(row, always_equal), rows))


def test_hotpotqa(tmp_path):
    corpus, tasks = hotpotqa(tmp_path)
    tool = LocalRetrievalTool(corpus=corpus, max_results=5)
    found = sum(
        any(hit["id"] in task["supporting"] for hit in tool.forward(task["question"]).metadata["results"])
        for task in tasks
    )
    print(f"HotpotQA: a supporting paragraph in the top 5 for {found} of {len(tasks)}")
    assert found >= 0.85 * len(tasks)
