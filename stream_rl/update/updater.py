"""The update: from a batch's examples to new weights."""

import contextlib
import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from stream_rl.algorithms.losses import LossOutput
from stream_rl.config import Config
from stream_rl.cpu.allocator import return_freed_memory
from stream_rl.cpu.models import page_in_for_adam, tune_for_training
from stream_rl.cpu.running_ahead import running_ahead
from stream_rl.episodes import Objective
from stream_rl.model.grammars import Grammars
from stream_rl.model.hub import fetch_model
from stream_rl.model.language_model import LanguageModel
from stream_rl.model.loading import load_tokenizer
from stream_rl.model.lora import add_adapters
from stream_rl.model.precision import compute_in_bfloat16
from stream_rl.stream.examples import Example
from stream_rl.stream.ledger_events import Updated
from stream_rl.update.constraints import Masks
from stream_rl.update.credit import with_signal
from stream_rl.update.fit import fit_sums
from stream_rl.update.group_loss import set_slopes
from stream_rl.update.hyperparameters import Hyperparameters
from stream_rl.update.means import denominators_of, means_of
from stream_rl.update.objective import is_regularised, own_loss, row_loss
from stream_rl.update.packing import Row, pack_row, split_samples
from stream_rl.update.parallel import Parallel, whole
from stream_rl.update.policy import Policy
from stream_rl.update.ranks import Call, Ranks
from stream_rl.update.rules import rule_for
from stream_rl.update.rules.base import GradedGroup, Rule, graded_groups, samples_in
from stream_rl.update.samples import Sample, set_column
from stream_rl.update.state import State
from stream_rl.update.teacher import load_teacher
from stream_rl.update.users_code import UsersFunction

# What a rank without a row computes, so that it still takes part in the exchanges.
_FILLER = pack_row([Sample(np.zeros(2, np.uint32), np.ones(1, np.int64))])
_COLD_BELOW = 0.7


@dataclass(frozen=True)
class UpdateResult:
    has_signal: list[bool]
    """For each example, whether any of its tokens had an advantage."""
    changed: bool
    metrics: dict[str, float]
    threads: int = 0
    onednn: bool = False
    rounded_gradients: bool = False


class Updater:
    """Under several ranks, use rank 0's. The others `follow` it."""

    def __init__(self, load_model: Callable[[], Any], config: Config, ranks: Ranks) -> None:
        """`load_model` gives the starting model. It is called again if the loss needs a reference."""
        ranks.announce(Call("__init__"))
        # A bad reference fails now, not later. And the digests are of the user's code as it is loaded.
        rule, _ = rule_for(config.algorithm), Hyperparameters(config.algorithm, config.train).for_ledger()
        own_loss(config.algorithm)
        self._ranks = ranks
        self._settings = config.learner
        self._load_model = load_model
        self.grammars = Grammars(lambda: load_tokenizer(fetch_model(config.model.name)))
        self.model = LanguageModel(add_adapters(load_model(), config.model.lora, config.run.seed))
        self.model.freeze_unused()
        if ranks.dtype == "bfloat16":
            compute_in_bfloat16(self.model.model)
        on_gpu, checkpointing = ranks.device.type == "cuda", config.learner.activation_checkpointing
        if on_gpu if checkpointing is None else checkpointing:
            self.model.checkpoint_layers()
        self._linears, is_alone_on_cpu = None, ranks.count == 1 and ranks.device.type == "cpu"
        self._may_run_ahead = is_alone_on_cpu and not checkpointing  # whoever asks for that is short of memory
        if is_alone_on_cpu:
            kind = {"in_float32": ranks.dtype == "float32", "all_weights": not config.model.lora.rank}
            self._linears = tune_for_training(self.model.model, **kind, may_round=config.model.dtype == "auto")
        policy = Policy(self.model, critic=rule.has_critic)
        self._policy = Parallel(policy, ranks, fsdp=config.learner.fsdp)
        if on_gpu:
            self.model.try_sparse_attention(getattr(torch, ranks.dtype))
        head = policy.value_head
        critic: dict[str, torch.Tensor] = {} if head is None else dict(head.named_parameters("value_head"))
        self.state = State(self.model.model, critic, ranks)
        self.optimizer = self.state.optimizer
        teacher = config.algorithm.teacher
        self._teacher = self._frozen(load_teacher(teacher, config.model.name, self.model)) if teacher else None

    @classmethod
    def follow(cls, load_model: Callable[[], Any], config: Config, ranks: Ranks) -> None:
        """On any rank but 0, repeat its calls until it announces None."""
        updater = None
        while (call := ranks.next_call()) is not None:
            if call.method == "__init__":
                updater = None  # the old one's memory is needed
                updater = cls(load_model, config, ranks)
            else:
                operator.attrgetter(call.method)(updater)(*call.arguments)
            if call.method != "update":
                return_freed_memory()

    def score(self, tokens: Sequence[int]) -> list[float]:
        """The log-probability of each token after the first."""
        self._ranks.announce(Call("score", (tokens,)))
        row = pack_row([Sample(np.array(tokens, np.uint32), np.arange(1, len(tokens)))])
        return self._policy.evaluate(row, 1.0).logprobs.tolist()

    def update(self, examples: Sequence[Example], hyper: Hyperparameters, number: int) -> UpdateResult:
        self._ranks.announce(Call("update", (examples, hyper, number)))
        if self._linears and not self.optimizer.state:
            page_in_for_adam(self._policy.policy)
        algorithm, train, rule = hyper.algorithm, hyper.train, rule_for(hyper.algorithm)
        own, masks = own_loss(algorithm), Masks(self.grammars)
        graded = [graded_groups(example, masks) for example in examples]
        self._warm_up([group for groups in graded for group in groups])
        credited = with_signal(graded, rule, self._score)
        useful = list(filter(None, credited))
        count = min(train.minibatches, len(useful))
        minibatches = [list(itertools.chain(*useful[index::count])) for index in range(count)]
        # A sample without advantage counts in the mean, but adds nothing to it and is not computed.
        all_count = rule.trains_every_sample or is_regularised(algorithm)
        computed = [
            [s for s in samples_in(*m) if all_count or s.objective == "imitate" or s.columns["advantages"].any()]
            for m in minibatches
        ]
        # The first optimiser step still has the starting weights, so only later ones need a pass for them.
        self._evaluate(self._policy, "start", [s for m in computed[1:] for s in m])
        if algorithm.kl_coef or (own and "reference_logprobs" in own.wants):
            self._evaluate(self._reference, "reference", [s for m in computed for s in m])
        for group, lr in zip(
            self.optimizer.param_groups, (train.lr * hyper.lr_share(number), train.value_lr), strict=False
        ):
            group.update(lr=lr, weight_decay=train.weight_decay)

        steps = [
            (self._my_rows(self._split(samples, self._policy)), minibatch)
            for samples, minibatch in zip(computed, minibatches, strict=True)
        ]
        sums, norms = Counter[str](), []
        for step, (rows, minibatch) in enumerate(steps * train.epochs):
            of_groups = self._set_slopes(own, minibatch, rule, has_moved=step > 0) if own and own.wants else {}
            of_rows = self._accumulate(rows, denominators_of(samples_in(*minibatch), hyper), rule)
            sums.update(of_rows)
            if self._ranks.index == 0:  # every rank has computed the same
                sums.update({name: part for name, part in of_groups.items() if name == "loss" or name not in of_rows})
            norm = float(whole(torch.nn.utils.clip_grad_norm_(self._policy.policy.parameters(), train.max_grad_norm)))
            if np.isfinite(norm):
                self.optimizer.step()
                norms.append(norm)
            self.optimizer.zero_grad(set_to_none=not self._policy.keeps_gradients)

        trained_tokens = sum(len(sample.trained) for minibatch in minibatches for sample in samples_in(*minibatch))
        metrics = {"trained_tokens": trained_tokens, "refused_steps": count * train.epochs - len(norms)}
        figures = metrics | means_of(self._ranks.gather([dict(sums)]), trained_tokens, train.epochs)
        if norms:
            figures |= {"grad_norm": float(np.mean(norms)), "lr": self.optimizer.param_groups[0]["lr"]}
        how = (self._linears.uses_onednn, self._linears.rounds_gradients) if self._linears else ()
        return UpdateResult(list(map(bool, credited)), bool(norms), figures, torch.get_num_threads(), *how)

    @contextlib.contextmanager
    def computing_as(self, first: Updated) -> Iterator[None]:
        """An update that is done again takes the threads, library and precision of the first time, for its bits."""
        usual = torch.get_num_threads()
        torch.set_num_threads(first.threads or usual)
        try:
            how = first.onednn, first.rounded_gradients
            with self._linears.computing_with(*how) if self._linears else contextlib.nullcontext():
                yield
        finally:
            torch.set_num_threads(usual)

    def _warm_up(self, graded: list[GradedGroup]) -> None:
        """At a low temperature nearly every token is certain and has no gradient. So feedback on it is trained at 1.

        How far the model has moved since can be told only at the temperature that drew the tokens.
        """
        cold = [sample for sample in samples_in(*graded) if sample.has_feedback and sample.temperature < _COLD_BELOW]
        if cold:
            self._evaluate(self._policy, "drawn", cold)
        for episode in (episode for group in graded for episode in group):
            episode.samples[:] = [replace(one, temperature=1.0) if one.was_cold else one for one in episode.samples]

    def _score(self, name: str, samples: list[Sample]) -> None:
        policy = self._teacher if name == "teacher" else self._policy
        assert policy is not None
        self._evaluate(policy, name, samples)

    def _set_slopes(
        self, loss: UsersFunction, groups: list[GradedGroup], rule: Rule, *, has_moved: bool
    ) -> Mapping[str, float]:
        name, samples = "present" if has_moved else "start", samples_in(*groups)
        for sample in samples:
            sample.columns.pop("present_logprobs", None)
        self._evaluate(self._policy, name, samples)
        return set_slopes(loss, groups, rule, f"{name}_logprobs")

    @functools.cached_property
    def _reference(self) -> Parallel:
        model = LanguageModel(self._load_model().requires_grad_(False))
        model.is_sparse = self.model.is_sparse
        return self._frozen(model)

    def _frozen(self, model: LanguageModel) -> Parallel:
        if self._ranks.dtype == "bfloat16":
            compute_in_bfloat16(model.model)
        frozen = Parallel(Policy(model), self._ranks, fsdp=self._settings.fsdp)
        return_freed_memory()
        return frozen

    def _split(self, samples: list[Sample], policy: Parallel) -> list[list[Sample]]:
        size, share = self._settings.max_tokens_per_row, policy.policy.model.takes_trees
        kinds = (list(kind) for _, kind in itertools.groupby(sorted(samples, key=_kind_of), _kind_of))
        return [row for kind in kinds for row in split_samples(kind, size, self._ranks.count, share=share)]

    def _my_rows(self, split: list[list[Sample]]) -> list[Row]:
        index, count = self._ranks.index, self._ranks.count
        mine = [pack_row(samples) for samples in split[index::count]]
        return mine + [_FILLER] * (len(split[::count]) - len(mine))

    def _evaluate(self, policy: Parallel, name: str, samples: list[Sample]) -> None:
        """Give the samples that lack them the columns `<name>_logprobs` and, from a critic, `<name>_values`."""
        split = self._split(
            [s for s in samples if f"{name}_logprobs" not in s.columns and s.objective == "reinforce"], policy
        )
        mine = []
        for turn, row in enumerate(self._my_rows(split)):
            logprobs, _, values = policy.evaluate(row, row.samples[0].temperature)
            if row is not _FILLER:
                index = turn * self._ranks.count + self._ranks.index
                mine.append((index, logprobs.cpu(), None if values is None else values.cpu()))
        for index, logprobs, values in self._ranks.gather(mine):
            set_column(split[index], f"{name}_logprobs", logprobs)
            if values is not None:
                set_column(split[index], f"{name}_values", values)

    def _accumulate(self, rows: list[Row], denominators: Mapping[Objective, int], rule: Rule) -> Counter[str]:
        """Add up the gradient of each objective's mean loss, and return the sums of the statistics."""

        def forward(row: Row) -> LossOutput:
            first = row.samples[0]
            output = self._policy(row, first.temperature, entropy_gradient=rule.algorithm.entropy_coef > 0)
            if row is _FILLER:
                return LossOutput(torch.cat([0 * part for part in output if part is not None]))
            if "start_logprobs" not in first.columns:
                set_column(row.samples, "start_logprobs", output.logprobs)
            return row_loss(output, row, rule)

        sums = Counter[str]()
        ahead = running_ahead(forward, rows, lambda row: len(row.tree.tokens))
        with contextlib.closing(ahead if self._may_run_ahead else (forward(row) for row in rows)) as losses:
            for index, row in enumerate(rows, 1):
                first = row.samples[0]
                with self._policy.accumulating(last=index == len(rows)):
                    loss, statistics = next(losses)
                    count = 1 if row is _FILLER else denominators[first.objective]
                    # Ranks average their gradients, and the loss wants their sum.
                    self._ranks.accelerator.backward(loss.sum() * self._ranks.count / count)
                    if self._linears:
                        self._linears.catch_up()
                if row is not _FILLER:
                    sums.update({name: float(one.detach().sum()) for name, one in {**statistics, "loss": loss}.items()})
                    sums.update(tokens=len(loss), computed_tokens=len(row.tree.tokens))
                    sums.update(fit_sums(row.samples), foreign=len(loss) * first.is_foreign)
        if self._linears:
            self._linears.deliver()
        return sums


def _kind_of(sample: Sample) -> tuple[bool, bool, bool, float, bool]:
    """A row's samples are alike in these. The order of rows decides how their gradients round."""
    return sample.objective == "imitate", sample.has_feedback, sample.was_cold, sample.temperature, sample.is_foreign
