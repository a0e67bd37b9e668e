import pytest

from stream_rl import TaskError
from stream_rl.data.messages import as_messages


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "content": "Six\nnines?", "name": "Ann", "tool_calls": None},
        {"from": "human", "value": "Six\nnines?"},
        {"role": None, "content": None, "from": "Human", "value": "Six\nnines?"},
        {"role": "user", "content": [{"type": "text", "text": "Six", "image": None}, {"text": "nines?"}]},
    ],
)
def test_each_shape_becomes_a_plain_message(message):
    assert as_messages([message, {"from": "gpt", "value": ""}]) == [
        {"role": "user", "content": "Six\nnines?"},
        {"role": "assistant", "content": ""},
    ]


@pytest.mark.parametrize("value", ["Why?", 7, None, [], ["a"], {"role": "user"}, [{"from": "Oslo", "to": "Rome"}]])
def test_other_values_are_no_message_list(value):
    assert as_messages(value) is None


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("Why?", "is not an object"),
        ({"content": "Why?"}, "has no 'role'"),
        ({"role": "narrator", "content": "Why?"}, "has the role 'narrator'"),
        ({"role": "user"}, "has no text in 'content'"),
        ({"from": "human", "value": {"a": 1}}, "has no text in 'value'"),
        ({"role": "user", "content": [{"type": "text"}]}, "has a part with no text"),
        ({"role": "user", "content": [{"type": "image_url", "image_url": {}}]}, "has a part of the type 'image_url'"),
        ({"role": "user", "content": [{"image": "a.png"}]}, "holds 'image'"),
        ({"role": "user", "content": "Why?", "images": ["a.png"]}, "holds 'images'"),
        ({"role": "assistant", "content": "", "tool_calls": [{}]}, "holds 'tool_calls'"),
    ],
)
def test_a_malformed_list_names_the_message_and_the_cause(message, cause):
    with pytest.raises(TaskError, match=f"message 2 of the prompt {cause}"):
        as_messages([{"role": "system", "content": "Be brief."}, message])
