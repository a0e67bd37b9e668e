"""Decides whether an answer and a truth say the same.

Clock times, words, units and plain numbers are settled here, because math-verify reads them all as algebra: to it,
4:30 equals 2:15, "east" equals "seat" and 2, 2, 3 equals 2, 3. What remains is a pair of expressions, which the
caller's function compares.

Where a text can be read in two ways:

- The `m` of `5 m` is a variable, unless the other side has a unit.
- Letters that make up a whole value are a sequence if they are all capitals, four or more small letters, or repeat a
  letter. So `RI` is not `IR`, though `V = RI` is `V = IR`.
- `1:10` and `2:20` are clock times, and differ. If only one side can be a time, both are ratios.
- `2e-1` is 0.2, unless the other side uses Euler's number. With spaces, `2e - 1` always uses that number.
"""

import re
from collections.abc import Callable
from fractions import Fraction

from stream_rl.rewards.notation import expand_powers_of_ten, for_parser, tidy
from stream_rl.rewards.units import Quantity, looks_like_a_word, read_quantity, units_agree

Compare = Callable[[str, str], bool]

_MAX_LENGTH = 2000  # some of the patterns take quadratic time
_NUMBER = re.compile(r"[-+]? ?(?:\d+(?:\.\d*)?|\.\d+)")
_COMMA_THOUSANDS = re.compile(r"(?:\w ?= ?)?[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?%?")
_CLOCK = re.compile(r"([01]?\d|2[0-4])(?::([0-5]\d(?::[0-5]\d)?))?(?:([ap])\.?m\.?)?", re.IGNORECASE)
_CHOICE = re.compile(r"\(?([a-zA-Z])\)?")
_WORDS = re.compile(r"[^\W\d_]{2,}(?: [^\W\d_]+)*")

# Letters that make up a whole value, or a whole item of a list.
_LETTERS = re.compile(r"(?:^|(?<=[,;=(\[])|(?<=\\\{)) ?([A-Za-z](?: ?[A-Za-z])+) ?(?=$|[,;)\]]|\\\})")
_LIST_MARKS = re.compile(r"[({\[]|[)}\]]|[,;]")


def same_answer(answer: str, truth: str, compare_expressions: Compare) -> bool:
    """Return whether two answers in LaTeX say the same. `compare_expressions` is called only for what needs algebra."""
    if answer == truth or max(len(answer), len(truth)) > _MAX_LENGTH:
        return answer == truth
    answer, truth = tidy(answer), tidy(truth)
    if answer and _without_spaces(answer) == _without_spaces(truth):
        return True
    for rule in (_same_time, _same_letter, _same_words):
        if (verdict := rule(answer, truth)) is not None:
            return verdict
    answer, truth = expand_powers_of_ten(answer, truth), expand_powers_of_ten(truth, answer)
    given, gold = read_quantity(answer), read_quantity(truth)
    if bool(given.unit) != bool(gold.unit):
        given, gold = read_quantity(answer, expect_unit=True), read_quantity(truth, expect_unit=True)
    if given.remark != gold.remark or not units_agree(given.unit, gold.unit):
        return False
    return any(_same_value(*pair, compare_expressions) for pair in _readings(given, gold))


def _same_time(answer: str, truth: str) -> bool | None:
    """Compare clock times. Return None unless both are times, or one says AM or PM, since 6:10 may be a ratio."""
    one, other = (_CLOCK.fullmatch(_plain(text).replace(" ", "")) for text in (answer, truth))
    says_half_of_day = any(time and time[3] for time in (one, other))
    if not one or not other:
        return False if says_half_of_day and ":" in answer + truth else None
    if not says_half_of_day and not (one[2] and other[2]):
        return None
    # A time without AM or PM is on the 24-hour clock, or else leaves them out as one may leave out a unit.
    left_out = not (one[3] and other[3]) and int(one[1]) == int(other[1])
    return (left_out or _hour(one) == _hour(other)) and (one[2] or "00") == (other[2] or "00")


def _hour(time: re.Match[str]) -> int:
    return int(time[1]) % 12 + (12 if time[3] in "pP" else 0) if time[3] else int(time[1])


def _same_letter(answer: str, truth: str) -> bool | None:
    """Compare single letters. Case counts for a variable, but not for a choice in parentheses such as (c)."""
    one, other = (_CHOICE.fullmatch(_plain(text)) for text in (answer, truth))
    if not one or not other:
        return None
    is_choice = ")" in answer + truth and one[1] in "abcdeABCDE"
    return one[1].lower() == other[1].lower() if is_choice else one[1] == other[1]


def _same_words(answer: str, truth: str) -> bool | None:
    """Compare words without regard to case. Return None if either may be a product of variables."""
    one, other = _plain(answer), _plain(truth)
    if not _WORDS.fullmatch(one) or not _WORDS.fullmatch(other) or re.search(r"\b(?:and|or)\b", f"{one} {other}"):
        return None
    if r"\text" in answer + truth or all(looks_like_a_word(text) or text.lower() == "no" for text in (one, other)):
        return _without_spaces(one).casefold() == _without_spaces(other).casefold()
    return None


def _readings(given: Quantity, gold: Quantity) -> list[tuple[str, str]]:
    """List the pairs of values to try. 35% may stand for 0.35 or, where the other side has no sign or unit, for 35."""
    scales = (1, 1) if given.scale == gold.scale else (given.scale, gold.scale)
    one, other = _scaled(given.value, scales[0]), _scaled(gold.value, scales[1])
    if ("%" in one) == ("%" in other):
        return [(one, other)]
    if (gold if "%" in one else given).unit:
        return []
    # A bare truth below 1 is a proportion far more often than a percentage, so 0.35% must not pass for 0.35.
    if "%" in one and (number := _number(other)) is not None and abs(number) < 1:
        return [(one, other)]
    return [(one.replace("%", ""), other.replace("%", "")), (one, other)]


def _scaled(value: str, scale: int) -> str:
    if _COMMA_THOUSANDS.fullmatch(value):
        value = value.replace(",", "")
    if scale == 1:
        return value
    number = _number(value)
    if number is not None and (number * scale).denominator == 1:
        return str(number * scale)
    return rf"{value}\cdot {scale}"


def _same_value(answer: str, truth: str, compare_expressions: Compare) -> bool:
    one, other = _number(answer), _number(truth)
    if one is not None and other is not None:
        return one == other
    if (same_time := _same_time(answer, truth)) is not None:
        return same_time
    if not answer or answer == truth:
        return bool(answer)
    return (
        not _sequences_differ(answer, truth)
        and compare_expressions(for_parser(answer), for_parser(truth))
        and not _repeats_differ(answer, truth, compare_expressions)
    )


def _sequences_differ(answer: str, truth: str) -> bool:
    """Return whether each side spells sequences of letters, such as orders or tosses of a coin, and not the same."""
    one, other = _sequences(answer), _sequences(truth)
    return bool(one and other) and one != other


def _sequences(text: str) -> set[str]:
    """A product of variables is short or mixes cases, as xyz and nRT do, and writes a repeated letter as a power."""
    found = set()
    for run in _LETTERS.finditer(text := _plain(text)):
        letters = run[1].replace(" ", "")
        shortest = 4 if letters.islower() else 3 if text[: run.start()].endswith("=") else 2  # V = IR is a formula
        is_one_case = letters.isupper() or letters.islower()
        if len(set(letters)) < len(letters) or (is_one_case and len(letters) >= shortest):
            found.add(letters)
    return found


def _repeats_differ(answer: str, truth: str, compare_expressions: Compare) -> bool:
    """Return whether two lists of the same values hold one of them a different number of times."""
    lists = _items(answer), _items(truth)
    if any(text.count("=") > len(items) for text, items in zip((answer, truth), lists, strict=True)):
        return False  # x = y = 2 gives two values in one item
    if min(map(len, lists)) == 1 and all(len(set(items)) == len(items) for items in lists):
        return False  # "0.5 or 1/2" gives one value in two forms
    counts: dict[str, list[int]] = {}
    for side, items in enumerate(lists):
        for item in items:
            first = next((seen for seen in counts if same_answer(item, seen, compare_expressions)), item)
            counts.setdefault(first, [0, 0])[side] += 1
    # A value that one side seems to lack is written in another way there, as 1 is in \pm 1.
    return any(one and other and one != other for one, other in counts.values())


def _items(text: str) -> list[str]:
    """The values in a list, with or without brackets around it. An equation stands for its right side."""
    text = re.sub(r",? ?(?:\\text\{,? ?(?:and|or) ?\}|\b(?:and|or)\b)", ",", text)
    if enclosed := re.fullmatch(r"[(\[]([^()\[\]]*)[)\]]|\\\{((?:(?!\\\{).)*)\\\}", text):
        text = enclosed[1] or enclosed[2] or ""
    items, start, depth = [], 0, 0
    for mark in _LIST_MARKS.finditer(text):
        depth += (mark[0] in "({[") - (mark[0] in ")}]")
        if mark[0] in ",;" and not depth:
            items.append(text[start : mark.start()])
            start = mark.end()
    return [item.rpartition("=")[2].strip() for item in (*items, text[start:])]


def _number(text: str) -> Fraction | None:
    """Read a plain number or percentage exactly. It is the common case, and needs no sympy."""
    digits = text.removesuffix("%")
    if len(digits) > _MAX_LENGTH or not _NUMBER.fullmatch(digits):
        return None
    return Fraction(digits.replace(" ", "")) / (1 if digits == text else 100)


def _plain(text: str) -> str:
    return " ".join(re.sub(r"\\text\{([^{}]*)\}", r" \1 ", text).split()).removesuffix(".")


def _without_spaces(text: str) -> str:
    """Remove spaces, except between digits: "3 5" is not 35, and "1, 200" is not 1,200."""
    return re.sub(r"(?<![\d,]) | (?!\d)", "", text)
