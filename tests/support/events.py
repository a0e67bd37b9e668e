"""Hand-made events."""

from stream_rl.episodes import LOGPROB, TOKEN, Ending, EndReason, Sampling, TokenStep, pack
from stream_rl.stream.events import EpisodeEnded, Group, Position, Round, StepTaken
from stream_rl.stream.examples import Outcome, StepsPointer
from stream_rl.stream.versions import Probe, Version


def group(batch=0, slot=0, size=1, offset=0, episodes=2, min_version=0):
    return Group(
        id=f"b{batch}-{slot}",
        task_id=f"@0:{offset}",
        task=b'{"question":"?"}',
        origin=Position(0, offset),
        round=Round(batch),
        round_size=size,
        slot=slot,
        episodes=episodes,
        sampling=Sampling(),
        seed=7,
        min_version=min_version,
        steps_offset=0,
        due=batch,
    )


def episode(of, group="b0-0", steps=2, version=0, final=True, reason=EndReason.DONE):
    """Its reward and tokens tell which attempt it came from."""
    step = TokenStep(0, pack([1, 2], TOKEN), pack([of.attempt], TOKEN), pack([-0.5], LOGPROB), version)
    ending = Ending(reason, float(of.attempt), error="" if reason.graded else "it broke")
    return [
        *(StepTaken(group, of, index, step) for index in range(steps)),
        EpisodeEnded(group, of, steps, ending, final),
    ]


def outcome(group, task_id, result, reason="", tries=(), pass_rate=0.0):
    pointers = [StepsPointer(of) for of in tries]
    return Outcome(task_id, "tasks", "reinforce", group, result, pointers, [], reason, group, pass_rate)


def version(number, files=None):
    return Version(number, files, Probe([1, 2], [-0.5], "float32"))
