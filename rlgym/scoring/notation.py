"""Brings the many ways to write an answer, in LaTeX, Markdown, Unicode or plain text, to one spelling in LaTeX."""

import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction

_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻ⁿ", "0123456789+-n")
_SUBSCRIPTS = str.maketrans("₀₁₂₃₄₅₆₇₈₉", "0123456789")
_SYMBOLS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{MULTIPLICATION SIGN}": r"\times ",
        "\N{MIDDLE DOT}": r"\cdot ",
        "\N{DOT OPERATOR}": r"\cdot ",
        "\N{FRACTION SLASH}": "/",
        "\N{UNION}": r"\cup ",
        "÷": "/",
        "π": r"\pi ",
        "∞": r"\infty ",
        "±": r"\pm ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "≠": r"\ne ",
        "≈": r"\approx ",
        "∈": r"\in ",
        "∅": r"\emptyset ",
    }
)
_STYLE = re.compile(
    r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:rm|bf|it|sf|tt)|mbox|boldsymbol|bm|emph|underline|boxed|fbox)"
    r"\s*\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}"
)
_END = "(?![a-zA-Z])"
_FUNCTIONS = "sqrt|pi|arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|ln|log|exp"


def _repeating(found: re.Match[str]) -> str:
    whole, fixed, period = found[1] or "0", found[2], found[3]
    value = (int(whole + fixed) + Fraction(int(period), 10 ** len(period) - 1)) / 10 ** len(fixed)
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _mixed(found: re.Match[str]) -> str:
    whole, above, below = map(int, filter(None, found.groups()))
    return rf"\frac{{{whole * below + above}}}{{{below}}}" if above < below else rf"{whole}\cdot {above}/{below}"


def _listed(found: re.Match[str]) -> str:
    """The lines of an aligned display, as a list."""
    return ", ".join(line.strip(" ,\n") for line in found[2].replace("&", " ").split("\\\\") if line.strip())


# In order: a later rule may rely on an earlier one.
_RULES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"(?<=\d)\s*(?:\{,\}|,\\!)\s*(?=\d{3}(?!\d))", ""),
    (r"(?<=\d)\{,\}(?=\d)", "."),
    (r"(?s)\\begin\{(aligned|gathered|cases)\}(.*)\\end\{\1\}", _listed),
    (r"\\\\(?:\[\w+\])?", r" \\cr "),
    (rf"\\(?:left|right|[bB]igg?[lr]?|displaystyle|textstyle|rm|bf|[lL]arge|[hH]uge){_END}|\\[!()\[\]]|[`\"]", ""),
    (r"(?i)^[\s*]*(?:the\s+)?(?:final\s+)?answer\b\**(?:\s+is\b|\s*[:=])[\s:]*", ""),
    (rf"\\[,;: ]|\\q?quad{_END}|~", " "),
    (r"^\s*([-+]?)\s*\$(?=[\d.][^$]*$)", r"\1\\$"),
    (r"(?<!\\)\$", ""),
    (r"\\([%$#&])", r"\1"),
    (r"(?<=[\w)])\s?\*\*\s?(?=[-\d(])", "^"),
    (r"\*\*+|^\s*\*|\*[\s.]*$", ""),
    (rf"\\[dtc]frac{_END}", r"\\frac"),
    (r"\\frac\s*(\d|\\pi)", r"\\frac{\1}"),
    (r"(\\frac\s*\{(?:[^{}]|\{[^{}]*\})*\})\s*(\w|\\pi)", r"\1{\2}"),
    (r"\s+(?=[}^_])|(?<=[{^_])\s+|(?<=\})\s+(?=\{)|(?<=\\frac)\s+(?=\{)|(?<=\\sqrt)\s+(?=\{)", ""),
    (rf"\^\{{\\circ\}}|\^\\circ{_END}|\\(?:text)?degree{_END}", "°"),
    (r"(?<=\d)\s*(?:\^\{?)?(?:st|nd|rd|th)\b\}?(?=[\s.]*$)", ""),
    (rf"\\(le|ge|ne)q(?:slant)?{_END}", r"\\\1"),
    (r"<=|>=", lambda m: r"\le " if m[0] == "<=" else r"\ge "),
    (rf"\\([lg])t{_END}", lambda m: "<" if m[1] == "l" else ">"),
    (r"\\\{\s*[a-z]\s*(?:\\in\s*\\mathbb\{R\}\s*)?(?:\\mid|\||:)(.*)\\\}", r"\1"),
    (r"\\varnothing|\\\{\s*\\\}", r"\\emptyset"),
    (r"(?i)(?<![\\a-z])inf(?:inity)?\b", r"\\infty"),
    (rf"(?<![\\a-zA-Z])({_FUNCTIONS}){_END}", r"\\\1"),
    (r"(?:√|\\sqrt)\s*(?:\(([^()]*)\)|(\d+(?:\.\d+)?|[a-z]))", lambda m: rf"\sqrt{{{m[1] or m[2]}}}"),
    ("√", r"\\sqrt"),
    (r"\^(?:\(([^()]*)\)|(-?\d+(?:\.\d+)?))", lambda m: f"^{{{m[1] or m[2]}}}"),
    (r"(?<![\w.])(\d+\.?\d*|\.\d+)[eE]([-+]?\d+)(?![\w.])", r"\1\\times 10^{\2}"),
    (r"(?<=\d)\s*(?:x|\*|\\cdot|\\times)\s*10\^", r"\\times 10^"),
    (r"(?<![\d.])\d{1,3}(?: \d{3})+(?![\d/])", lambda m: m[0].replace(" ", "")),
    (r"(\d*)\.(\d*)\\(?:overline|bar|dot)\s*\{(\d+)\}", _repeating),
    (r"(\d*)\.(\d*?)(\d+?)\3\3+\s*(?:\.\.\.|\\[lc]?dots)", _repeating),
    (r"(?<![\w.^/])(\d+)(?:\s*\\frac\{(\d+)\}\{(\d+)\}| (\d+)/(\d+))", _mixed),
    (r"\s+", " "),
    (r"^ |(?:(?<=[^\W\d_]{2}) ?!+)?[ .,;。]*$", ""),  # After anything but a word, "!" is a factorial.
]
_COMPILED = [(re.compile(pattern), replacement) for pattern, replacement in _RULES]


def plain(text: str) -> str:
    """The text without styles, spacing, delimiters of mathematics or a full stop. A dollar sign that is money stays."""
    text = re.sub("[⁰¹²³⁴-⁹⁺⁻ⁿ]+", lambda found: f"^{{{found[0].translate(_SUPERSCRIPTS)}}}", text)
    text = re.sub("[₀-₉]+", lambda found: f"_{{{found[0].translate(_SUBSCRIPTS)}}}", text)
    text = unicodedata.normalize("NFKC", re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)).translate(_SYMBOLS)
    text, changes = re.sub(r"\\(?:text)?color\{\w+\}\s*(?=(\{)?)", lambda m: r"\text" if m[1] else "", text), 1
    while changes:
        text, changes = _STYLE.subn(r" \1 ", text)
    for pattern, replacement in _COMPILED:
        text = pattern.sub(replacement, text)
    return text
