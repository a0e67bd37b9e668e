"""How replies that were drawn under a grammar are trained."""

import asyncio

import msgspec
import numpy as np
import pytest
import torch
from msgspec.structs import replace

from stream_rl.batching.fetch import corrected_example, live_example
from stream_rl.episodes import LOGPROB, TOKEN, Ending, EndReason, Episode, Sampling, TokenStep, pack, with_grammar
from stream_rl.inference.base import HeldTo, Request
from stream_rl.inference.local.sampler import TransformersSampler
from stream_rl.rollout.chat_format import ChatFormat
from stream_rl.rollout.demonstration import correction_tokens
from stream_rl.stream.examples import LivePointer
from stream_rl.stream.feedback import decode_feedback
from stream_rl.stream.live_events import Replied
from stream_rl.tools.formats.grammar import json_grammar
from stream_rl.update.constraints import screen_grammars
from tests.support.batches import Experiment, examples_of, gradient_of
from tests.support.models import END, tiny_model, tiny_tokenizer
from tests.support.schemas import PET, SUM

CHAT = ChatFormat(tiny_tokenizer())
PROMPT = CHAT.encode(CHAT.render([{"role": "user", "content": "Hi."}]))
X, Y = CHAT.encode("xy")


def ended(schema):
    return f"{json_grammar(schema)} <[{END}]>"


def one_choice(padding=""):
    return ended({"enum": [f"{padding}x{padding}", f"{padding}y{padding}"]})


@pytest.fixture
def experiment(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)
    tiny_model(seed=1).save_pretrained(tmp_path)

    def make(**algorithm):
        algorithm |= {"teacher": str(tmp_path)} if "teacher_coef" in algorithm else {}
        return Experiment(tiny_model(), algorithm=algorithm, reference=tiny_model(), name=str(tmp_path))

    return make


async def drawn(grammars, temperature=1.0, most=40):
    """One step for each grammar, all after one prompt and in one batch."""
    sampler = TransformersSampler(tiny_model(), set(), 4096)
    await sampler.resume(0)
    held = [HeldTo(CHAT.grammars.compiled(text), frozenset([END])) if text else None for text in grammars]
    requests = [Request(PROMPT, most, Sampling(temperature), [seed], held_to=one) for seed, one in enumerate(held)]
    replies = await asyncio.gather(*map(sampler.generate, requests))
    await sampler.close()
    steps = (TokenStep(0, pack(PROMPT, TOKEN), pack(r.tokens, TOKEN), pack(r.logprobs, LOGPROB), 0) for r in replies)
    return list(map(with_grammar, steps, grammars))


def group_of(steps):
    return [Episode([step], Ending(EndReason.DONE, float(index % 2))) for index, step in enumerate(steps)]


def rated(step, advantage, temperature=1.0):
    pointer = LivePointer([0], Sampling(temperature), 0.0, [0], [advantage])
    return live_example(pointer, [Replied("id", "id", "chain", 0, step, 0.0)])


def logprobs_of_x_and_y(model, before='"'):
    return model(torch.tensor([PROMPT + CHAT.encode(before)])).logits[0, -1, [X, Y]].log_softmax(-1)


@pytest.mark.parametrize("algorithm", [{"kl_coef": 0.1, "entropy_coef": 0.1}, {"name": "ppo"}])
@pytest.mark.parametrize("most", [40, 11], ids=["whole", "cut off"])
async def test_the_learner_has_the_samplers_probabilities_whatever_shares_a_row(experiment, algorithm, most):
    steps = await drawn([ended(PET), ended(SUM), "", ended({"const": 1}), ended({"type": "boolean"})] * 4, 0.8, most)
    figures = (trial := experiment(**algorithm)).update([group_of(steps)], 0.8).metrics
    assert figures["logprob_gap"] < 1e-4 and figures.get("kl", 0) < 1e-8
    assert trial.gradients[0].isfinite().all() and trial.gradients[0].norm() > 0
    unmasked = group_of([with_grammar(step, "") for step in steps])
    assert experiment().update([unmasked], 0.8).metrics["logprob_gap"] > 1


async def test_entropy_and_the_teacher_are_under_the_mask_too(experiment):
    steps = await drawn([one_choice()] * 2)
    figures = experiment(teacher_coef=1.0).update([group_of(steps)]).metrics
    with torch.no_grad():
        student, teacher = logprobs_of_x_and_y(tiny_model()), logprobs_of_x_and_y(tiny_model(seed=1))
    chosen = [int(np.frombuffer(step.reply, TOKEN)[1] == Y) for step in steps]
    assert figures["entropy"] == pytest.approx(float(-(student.exp() * student).sum()), abs=1e-4)
    assert figures["teacher_kl"] == pytest.approx(float((student - teacher)[chosen].mean()), abs=1e-4)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
async def test_forced_tokens_have_no_gradient_and_count_in_no_mean_or_length(experiment, temperature):
    (step,) = await drawn([one_choice("-" * 9)], temperature)
    result = (trial := experiment()).update([rated(step, -1.0, temperature)])
    own = logprobs_of_x_and_y(model := tiny_model(), '"' + "-" * 9)[int(Y in np.frombuffer(step.reply, TOKEN))]
    (own / (1 - own.detach().exp()).clamp(min=0.1)).backward()  # the boost of a reply of one token
    assert step.sampled == 22 and result.metrics["trained_tokens"] == 1
    torch.testing.assert_close(trial.gradients[0], gradient_of(model), atol=1e-4, rtol=1e-3)


async def test_a_reply_without_any_choice_has_no_signal(experiment):
    steps = await drawn([ended({"const": "x"})] * 2)
    result = experiment().update([group_of(steps), rated(steps[0], 1.0)])
    assert result.has_signal == [False, False] and not result.changed


@pytest.mark.parametrize(("correction", "trained"), [('"y"', 1), ("zzzz", 5)])
async def test_a_correction_is_imitated_under_the_mask_only_if_it_fits(experiment, correction, trained):
    (step,) = await drawn([one_choice()])
    feedback = decode_feedback(msgspec.json.encode({"target": "id", "correction": correction}))
    pointer, reply = LivePointer([0], Sampling(), None, [0], is_corrected=True), Replied("id", "id", "c", 0, step, 0.0)
    example, _ = corrected_example(pointer, [reply], feedback, lambda *given: correction_tokens(CHAT, *given))
    screen_grammars([example], CHAT.grammars)
    figures = experiment().update([example]).metrics
    assert figures["trained_tokens"] == trained
    if trained == 1:
        assert figures["loss"] == pytest.approx(-logprobs_of_x_and_y(tiny_model())[1].item(), abs=1e-4)


def test_a_correction_that_spaces_the_same_json_otherwise_does_not_differ():
    said = [*CHAT.encode('{"a": 1, "b": 2}'), END]
    corrections = ({"role": "assistant", "content": text} for text in ('{"b":2,"a":1}', '{"a": 1, "b": 3}'))
    assert [correction_tokens(CHAT, PROMPT, said, one)[2] for one in corrections] == [False, True]


async def test_a_bad_grammar_in_a_record_fails_only_its_episode(experiment):
    chain = "start: a0\n" + "".join(f"a{n}: a{n + 1}\n" for n in range(15_000)) + 'a15000: "x"'  # overflows a stack
    bad = ["start: (", "=", "start: <[99999]>", chain, "x" * 2**19, ended({"const": 1})]
    steps = await drawn([one_choice()] * 2)
    examples = examples_of([group_of([*steps, replace(steps[0], grammar=text)]) for text in bad])
    screen_grammars(examples, (trial := experiment()).updater.grammars)
    assert [len(example.episodes) for example in examples] == [2] * len(bad)
    assert all("grammar" in example.problem for example in examples)
    assert trial.update(examples).changed


def test_a_step_without_a_grammar_is_stored_as_it_always_was():
    assert "grammar" not in msgspec.to_builtins(with_grammar(TokenStep(0, b"", b"", b"", 0), ""))
