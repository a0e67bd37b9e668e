import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from typing import Any

from stream_rl.rewards.base import RewardOutput, answer_text, last_boxed
from stream_rl.rewards.truths import accepted_answers

_LATEX_COMMAND = re.compile(r"\\[A-Za-z]+")
_THOUSANDS = re.compile(r"(?<=\d)(?:,|\{,\}|,\\!|\\,|[\u2009\u202f])(?=\d{3}\b)")
_WORD = re.compile(r"(?<!\w)-?\d+(?:\.\d+)?(?!\w)|[^\W_]+(?:[+#]+(?![\w+#]))?")  # 2.5 is not 25, nor C# C++
_DOTTED = re.compile(r"(?<![\w.])(?:(?:[^\W\d_]\. ?)+[^\W\d_]|(?:[^\W\d_]{1,2}\.)+[^\W\d_]{1,2})\b")  # U. S. and Ph.D.
_SPACED = re.compile(r"(?<!\S)[^\W\d_](?: [^\W\d_])+(?!\S)")
_MAX_ANSWER = 10_000


def search_reward_fn(task_info: Mapping[str, Any], action: Any) -> RewardOutput:
    """1 if the last \\boxed{...} has the words of the `ground_truth` (or one of a list of them), else 0.

    Case, accents, punctuation and articles do not count. `metadata["f1"]` has the overlap, for partial credit.
    """
    truths = [_words(truth) for truth in accepted_answers(task_info)]
    answer = last_boxed(answer_text(action))
    words = _words((answer or "")[:_MAX_ANSWER])
    correct = bool(words) and words in truths
    return RewardOutput(float(correct), {"answer": answer, "f1": max(_f1(words, one) for one in truths)}, correct)


def _words(text: str) -> list[str]:
    text = unicodedata.normalize("NFKD", _THOUSANDS.sub("", _LATEX_COMMAND.sub(" ", text))).casefold()
    plain = "".join(c for c in text if not unicodedata.combining(c) and c not in "'’").replace("\\#", "#")
    words = _WORD.findall(_DOTTED.sub(_closed_up, plain))
    without_articles = " ".join(word for word in words if word not in ("a", "an", "the"))
    return _SPACED.sub(_closed_up, without_articles).split() or words or text.split()


def _closed_up(abbreviation: re.Match[str]) -> str:
    return re.sub("[. ]", "", abbreviation[0])


def _f1(answer: list[str], truth: list[str]) -> float:
    shared = (Counter(answer) & Counter(truth)).total()
    return 2 * shared / (len(answer) + len(truth)) if shared else 0.0
