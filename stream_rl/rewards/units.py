r"""Tells a value from what is written after it.

A unit, as in `7\text{ cm}`, may be left out, but two answers that both give one must agree on it. A scale, as in
`7\text{ million}`, multiplies the value. Any other words, as in `7\text{ or more}`, are a remark, and the other answer
must make the same remark.
"""

import re
from dataclasses import dataclass

Unit = frozenset[tuple[str, int]]
"""Each name in a unit with its power: metres per second is {("m", 1), ("s", -1)}."""

# Each entry lists the spellings of one unit. Other words, such as "apples", are units with one spelling.
_SPELLINGS = """
    mm millimeter millimetre, cm centimeter centimetre, dm decimeter decimetre, m meter metre, km kilometer kilometre,
    inch inches in, ft foot feet, yd yard, mi mile, acre, ha hectare, unit,
    mg milligram, g gm gram, kg kilogram, lb pound £, oz ounce, ton tonne, mol mole,
    ml mL milliliter millilitre, L l liter litre, gal gallon,
    ms millisecond, s sec second, min minute, h hr hour, day, week, month, yr year,
    ° deg degree, rad radian, C celsius, F fahrenheit, K kelvin, $ dollar usd, € euro, cent, rs rupee,
    N newton, J joule, W watt, V volt, A amp ampere, Ω ohm, Pa pascal, Hz hertz, T tesla, M molar,
    kW kilowatt, kJ kilojoule, cal calorie, kcal kilocalorie
"""
_NAMES = {spelling: entry.split()[0] for entry in _SPELLINGS.split(",") for spelling in entry.split()}
_SHORTHANDS = {"mph": "mi/h", "kph": "km/h", "kmh": "km/h", "kmph": "km/h", "cc": "cm^3"}
_POWER_BEFORE = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
_POWER_AFTER = {"squared": 2, "cubed": 3}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_MONEY_SCALES = {"k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9, "bn": 10**9}
_CHANGES_THE_VALUE = re.compile(
    r"or|nor|either|not|no|maybe|perhaps|possibly|probably|otherwise|else|if|unless|but|wrong|incorrect|false"
    r"|least|most|than|above|below|under|up|plus|minus|negative|divided|pi|factorial|root|sqrt|power|mod|modulo"
    r"|zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|infinity|lakh|crore|\w+illion"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|half|halves|halved|doubled|tripled|[万亿千百或].*"
    r"|(?:third|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand|\w+illion)th)s"
)

_POWER = r"(?:\^(?:\{ ?-?\d ?\}|-?\d)|[²³])"
_TEXT = rf"(?:\\text\{{(?:[^{{}}]|\{{[^{{}}]*\}})*\}}|\\Omega){_POWER}?"
_TEXT_ENDING = re.compile(rf"(?:° ?)?(?:\\mu ?)?{_TEXT}(?: ?(?:/|\\cdot)? ?{_TEXT})*$|° ?[CF]?$")
_BARE_ENDING = re.compile(rf"(?:(?<=[\d}}%])|(?<=\\pi ))(?: ?[a-zA-Z]+{_POWER}?(?![a-zA-Z])[./]?)+$")
_BASE = re.compile(r"((?:\w ?= ?)?)\(?(-?\d[\dA-F.]*)\)?_(?:\{ ?(\d+) ?\}|(\d+))")
_CURRENCY = re.compile(r"(?:\\?\$|[€£]) ?")
_TOKEN = re.compile(r"\^-?\d|[^\W\d_]+(?:['’-][^\W\d_]+)*|[^\s.,()]")


@dataclass(frozen=True)
class Quantity:
    """An answer taken apart into its value, which is LaTeX, and what was written round the value."""

    value: str
    unit: Unit = frozenset()
    scale: int = 1
    remark: str = ""


def read_quantity(text: str, *, expect_unit: bool = False) -> Quantity:
    """Take a tidied answer apart. The `m` of `5 m` is a variable unless `expect_unit` says otherwise."""
    if base := _BASE.fullmatch(text):
        return Quantity(base[1] + base[2], frozenset({(f"base {base[3] or base[4]}", 1)}))
    currency = [sign.strip("\\ ") for sign in _CURRENCY.findall(text)[:1]]
    text = _CURRENCY.sub("", text)
    value, ending = _split(text, expect_unit)
    words = _tokens(ending)
    scales = _SCALES | _MONEY_SCALES if currency else _SCALES
    scale = 1
    while words and (factor := scales.get(words[0]) or scales.get(_singular(words[0]))):
        scale, words = scale * factor, words[1:]
    unit = _unit(currency + words)
    if unit is None:
        return Quantity(value, scale=scale, remark=" ".join(words).casefold())
    # A list may repeat its unit after each value.
    return Quantity(value.replace(f"{ending},", ","), unit, scale)


def units_agree(one: Unit, other: Unit) -> bool:
    """Return whether two units can mean the same: "apples" and "red apples" can, "km" and "km/h" cannot."""
    shorter, longer = sorted((one, other), key=len)
    if not shorter <= longer:
        return False
    # A bare sign says too little to contradict "degrees Celsius" or "dollars per hour".
    vague = all(name in ("°", "$") for name, _ in shorter)
    return vague or not any(name in _NAMES for name, _ in longer - shorter)


def looks_like_a_word(letters: str) -> bool:
    """Tell a word from a product of variables, which is short, has no vowel (mgh) or is in order (abc)."""
    letters = letters.casefold()
    in_order = list(letters) == sorted(letters)
    return len(letters) > 2 and not in_order and bool(re.search("[aeiou]|y$", letters.replace("xy", "")))


def _split(text: str, expect_unit: bool) -> tuple[str, str]:
    """Return the value and the words after it, or the whole text and nothing."""
    if ending := _TEXT_ENDING.search(text):
        value = text[: ending.start()].strip()
        follows_a_value = re.search(r"[\w})\]%!]$", value) and not re.search(r"\\(?:cdot|times|in|to)$", value)
        is_a_variable = not expect_unit and _is_a_variable(ending[0], value)
        if follows_a_value and not re.fullmatch(_TEXT, value) and not is_a_variable:
            return value, ending[0]
    elif ending := _BARE_ENDING.search(text):
        value, words = text[: ending.start()].strip(), re.findall("[a-zA-Z]+", ending[0])
        spaced = ending[0].startswith(" ")
        one_letter_allowed = expect_unit or bool(re.search(r"[a-z]{2}/|m/s", ending[0]))
        if not _has_variables(value) and all(_is_a_bare_unit(word, spaced, one_letter_allowed) for word in words):
            return value, ending[0]
    return text, ""


def _has_variables(value: str) -> bool:
    return bool(re.search("[a-zA-Z]", re.sub(r"\\[a-zA-Z]+|^\w ?=", "", value)))


def _is_a_variable(ending: str, value: str) -> bool:
    r"""Return whether the ending is `\Omega`, or an upright letter that names no unit or follows other variables."""
    if letter := re.fullmatch(rf"\\text\{{([a-zA-Z])\}}{_POWER}?", ending):
        return letter[1] not in _NAMES | _MONEY_SCALES or _has_variables(value)
    return ending.startswith(r"\Omega")


def _is_a_bare_unit(word: str, spaced: bool, one_letter_allowed: bool) -> bool:
    r"""Return whether letters outside `\text{}` name a unit. They are variables more often than not."""
    if len(word) == 1 or (word in ("mg", "gm", "ms", "rs", "in") and not spaced):
        return one_letter_allowed and word in _NAMES
    return _name(word) in _NAMES or word in _SHORTHANDS | _POWER_BEFORE or (spaced and looks_like_a_word(word))


def _tokens(ending: str) -> list[str]:
    for latex, plain in ((r"\Omega", "Ω"), (r"\mu", "μ"), (r"\cdot", " "), ("²", "^2"), ("³", "^3"), (r"\text", " ")):
        ending = ending.replace(latex, plain)
    ending = re.sub(r"\w+", lambda word: _SHORTHANDS.get(word[0], word[0]), ending)
    return _TOKEN.findall(re.sub(r"\{ ?", "", ending).replace("}", " "))


def _unit(words: list[str]) -> Unit | None:
    """Read words as a unit. Return None if they hold a number, a hedge or anything else that a unit does not."""
    parts: list[tuple[str, int]] = []
    sign = power = 1
    for index, word in enumerate(words):
        lower = word.casefold()
        if lower in ("/", "per"):
            sign = -1
        elif lower in _POWER_BEFORE and index + 1 < len(words):
            power = _POWER_BEFORE[lower]
        elif lower in _POWER_AFTER or re.fullmatch(r"\^-?\d", word):
            if not parts:
                return None
            parts[-1] = (parts[-1][0], parts[-1][1] * (_POWER_AFTER.get(lower) or int(word[1:])))
        elif word in _NAMES or (_is_a_label(word) and not _CHANGES_THE_VALUE.fullmatch(lower)):
            parts.append((_name(word), sign * power))
            power = 1
        else:
            return None
    if ("C", 1) in parts or ("F", 1) in parts:
        parts.append(("°", 1))  # "Celsius" and "degrees Celsius" are one unit
    return frozenset(parts)


def _is_a_label(word: str) -> bool:
    """Return whether a word can name what is counted. Most single letters cannot: they are variables or choices."""
    stands_alone = len(word) > 1 or word in "adt" or not word.isascii()
    return word[0].isalpha() and stands_alone and _singular(word) not in _SCALES


def _name(word: str) -> str:
    if word in _NAMES:
        return _NAMES[word]
    singular = _singular(word)
    # The case of a short symbol has a meaning: mW is not MW.
    return _NAMES.get(word.casefold()) or _NAMES.get(singular) or (singular if len(word) > 3 else word)


def _singular(word: str) -> str:
    word = re.sub("ies$", "y", word.casefold())
    return re.sub("(?<=[xh])es$|(?<=ss)es$|(?<!s)s$", "", word) if len(word) > 2 else word
