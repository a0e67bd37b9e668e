"""The helper process of symbolic.py: a JSON pair in, a verdict out, until its input closes.

It calls math-verify's parser, latex2sympy, directly. `math_verify.parse` hides the parser's errors, and has no option
to keep the case of a letter.
"""

import json
import logging
import re
import signal
import sys
from functools import lru_cache
from typing import Any

import sympy  # type: ignore[import-untyped]
from latex2sympy2_extended import latex2sympy2 as latex  # type: ignore[import-untyped]
from math_verify import verify
from math_verify.grader import should_treat_as_complex
from math_verify.parser import get_last_eq

# The library's removal of units also removes variables and hedges, so units.py does that job.
_NORMALIZATION = latex.NormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")
_CONVERSION = latex.ConversionConfig(lowercase_symbols=False)
_DECIMAL_PLACES = 6
_SIGNIFICANT_DIGITS = 3


def serve(deadline: float) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when to stop
    logging.disable(logging.WARNING)  # math-verify warns that its own timeouts are off
    print("ready", flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_REAL, 2 * deadline)  # kills this process even if the parent has died
        print(json.dumps(_verdict(*json.loads(line))), flush=True)
        signal.setitimer(signal.ITIMER_REAL, 0)


def _verdict(answer: str, truth: str) -> dict[str, Any]:
    stage = "normalize the answer and the truth"
    try:
        answer, truth = (latex.normalize_latex(text, _NORMALIZATION) for text in (answer, truth))
        if answer and answer == truth:
            return {"equal": True}
        stage = "read the truth"
        gold = _parse(truth)
        stage = "read the answer"
        given = _parse(answer)
        stage = "compare the answer with the truth"
        differ = (
            _set_against_tuple(answer, given, gold)
            or _set_against_tuple(truth, gold, given)
            or _differ_in_case(given, gold)
            or _multiplies_words_by_zero(given)
        )
        return {"equal": not differ and _equal(given, gold)}
    except Exception as error:
        # The parser raises a plain Exception for bad LaTeX, which is common. Any other type may be a library's fault.
        unexpected = None if type(error) is Exception else type(error).__name__
        reason = " ".join(str(error).split())[:200]
        return {"error": f"could not {stage}: {unexpected or 'bad LaTeX'}: {reason}", "unexpected": unexpected}


@lru_cache(maxsize=256)
def _parse(text: str) -> Any:
    is_real = not should_treat_as_complex(text)
    try:
        return latex.latex2sympy(text, is_real=is_real, normalization_config=None, conversion_config=_CONVERSION)
    except Exception:
        # In a chain such as "a = ... = 5" only the end is the answer, so the middle need not be readable.
        if get_last_eq(text) == text:
            raise
        return _parse(get_last_eq(text))


def _set_against_tuple(text: str, expression: Any, other: Any) -> bool:
    """Return whether `text` is a set in braces and `other` has an order. math-verify would let the two be equal."""
    ordered = (sympy.Tuple, sympy.Interval)
    return bool(re.search(r"\\\{|\\lbrace|^\{.*,", text) and not expression.atoms(*ordered) and other.atoms(*ordered))


def _differ_in_case(one: Any, other: Any) -> bool:
    """Return whether the variables differ only in case. math-verify ignores that in long names, such as R_1."""
    names = [{symbol.name for symbol in side.atoms(sympy.Symbol)} for side in (one, other)]
    return names[0] != names[1] and sorted(map(str.lower, names[0])) == sorted(map(str.lower, names[1]))


def _multiplies_words_by_zero(expression: Any) -> bool:
    """Return whether words would vanish. The parser reads "not 0" as a product, whose value is 0."""
    return any(
        sympy.S.Zero in product.args and any(len(symbol.name) > 1 for symbol in product.atoms(sympy.Symbol))
        for product in expression.atoms(sympy.Mul)
    )


def _equal(given: Any, gold: Any) -> bool:
    """Compare with as many decimal places as the smallest number needs. With a fixed count, tiny values all equal 0."""
    zeros = max(_leading_zeros(given), _leading_zeros(gold))
    rounded = given.has(sympy.Float) or gold.has(sympy.Float)
    return bool(
        verify(
            gold,
            given,
            float_rounding=max(_DECIMAL_PLACES, zeros + _SIGNIFICANT_DIGITS),
            numeric_precision=zeros + (15 if rounded else 50),
            timeout_seconds=None,
            raise_on_error=True,
        )
    )


def _leading_zeros(expression: Any) -> int:
    """Count the zeros after the decimal point of the smallest number in an expression: 0.002 has two."""
    if isinstance(expression, sympy.MatrixBase):
        return max(map(_leading_zeros, expression), default=0)
    zeros = max(map(_leading_zeros, expression.args), default=0)
    if isinstance(expression, sympy.Expr) and expression.is_number:
        size = abs(expression.evalf(5))
        # A sum that cancels has a value of rounding noise, which sympy marks as having no precision.
        if size.is_Float and size.is_comparable and 0 < size < 1:
            return max(zeros, int(-sympy.log(size) / sympy.log(10.0)))
    return zeros


if __name__ == "__main__":
    serve(float(sys.argv[1]))
