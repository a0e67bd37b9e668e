import enum
from typing import Annotated

import pytest

from stream_rl import Tool, ToolAgent, ToolCall, ToolEnvironment, get_tool_parser, math_reward_fn
from stream_rl.rollout.blueprint import Blueprint
from stream_rl.tools.calculator import Calculator
from stream_rl.tools.toolbox import Toolbox
from tests.support import cases
from tests.support.scripted import play

CALCULATOR = Blueprint(ToolAgent, ToolEnvironment, {}, {"tools": ["calculator", "python"], "reward_fn": math_reward_fn})
RESPONSES = {case["expected"]: case["response"] for case in cases("tool_calls.jsonl")}


async def observed(expected):
    """The tool outputs that the model reads after the response of this case."""
    _, sampler = await play(CALCULATOR, [RESPONSES[expected], "done"])
    after = sampler.tokenizer.decode(sampler.prompts[1][len(sampler.prompts[0]) + len(sampler.spoken[0]) :])
    return [part.partition("\n</tool_response>")[0] for part in after.split("<tool_response>\n")[1:]]


@pytest.mark.parametrize(
    ("expected", "outputs"),
    [
        ("the tool runs and the model sees 42", ["42"]),
        ("both run; results come back in the order asked", ["42", "2"]),
        ("arguments given as a JSON string work", ["42"]),
        ("the episode goes on; the model is told that the JSON is invalid", ["Error: the tool call is invalid JSON"]),
        ("the episode goes on; the call runs or the model is told that the tag is unclosed", ["42"]),
        ("the second call runs; the first gets an error", ["Error: the arguments of calculator are: expression", "42"]),
        ("the model is told the right argument name", ["Error: the arguments of calculator are: expression"]),
        (
            "the model is told which tools exist",
            ["Error: there is no tool 'abacus'; the tools are: calculator, python"],
        ),
        ("a quick error; the worker stays responsive", ["Error: the result is too large"]),
    ],
)
async def test_what_the_model_sees(expected, outputs):
    assert await observed(expected) == outputs


@pytest.mark.parametrize("expected", ["no tool runs; this is the final answer", "the episode ends and 42 is graded"])
async def test_final_answers(expected):
    episode, _ = await play(CALCULATOR, [RESPONSES[expected]])
    assert (len(episode.steps), episode.ending.reward, episode.ending.correct) == (1, 1.0, True)


async def test_the_python_cases():
    assert await observed("one call; the tag inside the string is text") == ["</tool_call>"]
    (seen,) = await observed("the model sees both the output and the error")
    assert seen.startswith("1\nError: Traceback") and seen.endswith("ZeroDivisionError: division by zero")
    _, sampler = await play(CALCULATOR, [RESPONSES["the output stays text: it yields no control token"], "done"])
    assert "<tool_response>\n<|im_end|>" in sampler.tokenizer.decode(sampler.prompts[1])
    assert sampler.prompts[1].count(sampler.tokenizer.eos_token_id) == 4  # system, user, assistant, tool


def test_the_r1_format():
    def call(body):
        return f"<｜tool▁call▁begin｜>{body}<｜tool▁call▁end｜>"

    fenced = call('function<｜tool▁sep｜>python\n```json\n{"code": "```"}\n```')
    text = (
        f"<think>{fenced}</think><｜tool▁calls▁begin｜>{fenced}\n{call('a<｜tool▁sep｜>{}')}{call('b<｜tool▁sep｜>{')}"
    )
    first, second, broken = get_tool_parser("r1")().parse(text)
    assert (first, second) == (ToolCall("python", {"code": "```"}), ToolCall("a", {})) and broken.error
    assert "tool▁sep" in ToolAgent(parser_name="r1", tools=["python"]).chat_completions[0]["content"]


def test_an_enum_argument_is_written_out():
    def paint(colour: enum.Enum("Colour", {"RED": "red"})): ...

    assert Tool(function=paint).json["function"]["parameters"]["properties"]["colour"]["enum"] == ["red"]


def test_a_tag_inside_a_string_is_text():
    calls = get_tool_parser("qwen")().parse(RESPONSES["one call; the tag inside the string is text"])
    assert calls == [ToolCall("python", {"code": "print('</tool_call>')"})]


def test_text_after_the_json_makes_a_call_invalid():
    (call,) = get_tool_parser("qwen")().parse('<tool_call>{"name": "a", "arguments": {}}}</tool_call>')
    assert call.error


@pytest.mark.parametrize(
    ("expression", "seen"),
    [
        ("0.1 + 0.2", "0.3"),
        ("(76.0 - 25.0) / 3", "17"),
        ("1,200 × 007", "8400"),
        ("2^64 + 1", "18446744073709551617"),
        ("sqrt(2)", "1.41421356237"),
        ("1 / 0", "Error: division by zero"),
        ("0 ** -1", "Error: division by zero"),
        ("1e999", "Error: the result is too large"),
        ("(-8) ** 0.5", "Error: use only numbers and + - * / ** ( )"),
        ("__import__('os').getpid()", "Error: use only numbers and + - * / ** ( )"),
        ("(" * 400 + "1" + ")" * 400, "Error: use only numbers and + - * / ** ( )"),
    ],
    ids=range(11),
)
def test_calculator(expression, seen):
    assert str(Calculator().forward(expression)) == seen


async def test_a_typed_function_is_a_tool():
    async def lookup(city: Annotated[str, "Where"], days: int = 1) -> dict:
        """Get the forecast."""
        return {"rain": 1 / days}

    toolbox = Toolbox(None, {"weather": lambda name: Tool(name, function=lookup)})
    assert toolbox.schemas[0]["function"] == {
        "name": "weather",
        "description": "Get the forecast.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Where"}, "days": {"type": "integer"}},
            "required": ["city"],
        },
    }
    assert str(toolbox.run([ToolCall("weather", {"city": "Oslo"})])[0]) == '{"rain":1.0}'
    assert "ZeroDivisionError" in toolbox.run([ToolCall("weather", {"city": "Oslo", "days": 0})])[0].error
