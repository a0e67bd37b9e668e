"""Prints 64 demonstrations of the calculator task, in OpenAI's shape for fine-tuning.

python examples/demonstrations.py > demonstrations.jsonl
"""

import json

from stream_rl import DatasetRegistry

SYSTEM_PROMPT = "Use the calculator tool, then give the answer in \\boxed{}."
SIGNS = {"times": "*", "plus": "+", "minus": "-"}

for task in list(DatasetRegistry.load_dataset("arithmetic", "train"))[:64]:
    a, word, b = task["question"].removesuffix("?").split()[2:]
    call = {"name": "calculator", "arguments": json.dumps({"expression": f"{a} {SIGNS[word]} {b}"})}
    messages = [
        {"role": "system", "content": SYSTEM_PROMPT},
        {"role": "user", "content": task["question"]},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "1", "content": task["ground_truth"]},
        {"role": "assistant", "content": f"\\boxed{{{task['ground_truth']}}}"},
    ]
    print(json.dumps({"messages": messages}))
