"""Finds a response's final answer. One that gives several values together has them all, so that a hedge shows."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from rlgym.scoring.notation import plain
from rlgym.scoring.numbers import read_quantity
from rlgym.scoring.reasoning import after_reasoning
from rlgym.scoring.units import leading_unit

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?:\s*\{|\s+(?P<unbraced>[^\s${]+))")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_HASHES = re.compile(r"#{4,}")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_LEAD_IN = re.compile(r"[*\s]*(?:(?:the\s+)?(?:final\s+)?answer\b(?:\s+is)?)?[\s:=*]*", re.IGNORECASE)
_NUMBERED_HEADING = re.compile(r"[*\s]*\d+(?:\.\d+)*[.):]\**\s+\S")
_WORD = re.compile(r"(?<![\\\w])[^\W\d_]{2,}")

_CORRECTION = re.compile(r"\b(?:rather|no|actually|wait|instead|mistake|wrong|correction|sorry|i mean)\b", re.I)
_ALTERNATIVE = re.compile(r"\b(?:or|maybe|perhaps|possibly|alternatively|otherwise|could|might|may)\b|或", re.I)
_CONCLUSION = re.compile(r"\b(?:so|thus|therefore|hence|then|final|finally|answer|gives|giving)\b", re.I)
_SENTENCE_END = re.compile(r"[.!?](?=\s|$)|\n")
_LONGEST_GAP, _MOST_PARTS = 80, 50
_OR = r"\bor(?:\s+(?:maybe|perhaps|possibly))?"
_NUMBER_AFTER = re.compile(rf"[\s$,(]*(?:\\\))?[\s,(]*{_OR}[\s$]+(-?\d+(?:[./]\d+)?)[$)]*(?:\.?[ \t]*(?:\n|$)|\. )")
_NUMBER_BEFORE = re.compile(rf"(?:^|[\s$])(-?\d+)[$,]*\s+{_OR}\s+(?:\$|\\\()?\s*$")

_ANSWER_IS = re.compile(
    r"\b(?:answers?|correct (?:option|choice))\b\**(?:\s+(?:is|are)\b|\s*[:=])[\s:*]*", re.IGNORECASE
)
_TERM = r"(?:\\[a-z]+(?:\{[^{}]*\})+|\(?-?\d(?:[\d,.]*\d)?(?:e[-+]?\d+)?[⁻⁰¹²³⁴-⁹]*\)?%?)"
_MATHEMATICS = re.compile(
    r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|(?<!\\)\$(?!\d[\d,.]* [a-z]{2})([^$\n]+)\$"
    rf"|(?<![\w.])({_TERM}(?:\s*[-+*/^=:\u00d7÷]\s*\$?{_TERM})*)(?!\w)",
    re.DOTALL,
)
_DOUBT = re.compile(r"\b(?:not|maybe|perhaps|possibly|might|if)\b|n't\b|\?", re.IGNORECASE)
_BOUND = re.compile(r"at (?:least|most)|\w+ than|over|under|above|below|between", re.IGNORECASE)
_LONGEST_ENDING = 2000


class Span(NamedTuple):
    """A candidate for the final answer, and where it stands in the response."""

    start: int
    end: int
    content: str


def marked_answer(response: str) -> list[str] | None:
    """What the last `####` or the last boxes hold, whichever come later. None if the response has neither."""
    text = after_reasoning(response).rstrip("# \t\r\n")  # A closing marker, as in "#### 42 ####", opens no answer.
    boxes = list(_boxes(text))
    rest = text[boxes[-1].end :] if boxes else text
    for marker in reversed(list(_HASHES.finditer(rest))):
        line, _, below = rest[marker.end() :].strip().partition("\n")
        if not _is_heading(line, bool(below), after_box=bool(boxes)):
            return [_LEAD_IN.sub("", line, count=1)]
    return _last_boxes(text, boxes) if boxes else None


def boxed_answer(response: str) -> list[str]:
    text = after_reasoning(response)
    return _last_boxes(text, list(_boxes(text)))


def tagged_answer(response: str) -> list[str]:
    """What the last `<answer>` tags hold."""
    text = after_reasoning(response)
    return [span.content for span in _last_group(text, [Span(*m.span(), m[1]) for m in _TAGGED.finditer(text)])]


def unmarked_answers(response: str) -> Iterator[list[str]]:
    """Ways to read a response that has no marker: the sentence that ends it, whole, and the mathematics in that."""
    if tagged := tagged_answer(response):
        yield tagged
        return
    text = after_reasoning(response).strip()[-_LONGEST_ENDING:]
    *before, stated = _ANSWER_IS.split(text)
    # A display's line breaks end no sentence.
    stated = _MATHEMATICS.sub(lambda found: found[0].replace("\n", " "), stated)
    sentences = [part for part in re.split(r"(?<=[.!?])\s+|\n", stated) if part.strip()] or [""]
    if before:
        sentence = " ".join([sentences[0], *(part for part in sentences[1:2] if _ALTERNATIVE.match(part))])
    else:
        sentence = next((part for part in reversed(sentences) if _MATHEMATICS.search(part)), sentences[-1])
    yield [sentence if before else text]
    if not _DOUBT.search(sentence) and not (before and _BOUND.match(sentence)):
        spans = [_with_unit(sentence, Span(*m.span(), m[m.lastindex or 0])) for m in _MATHEMATICS.finditer(sentence)]
        yield [span.content for span in _last_group(sentence, spans)]


def _boxes(text: str) -> Iterator[Span]:
    """One that is never closed holds nothing, and so takes the place of any earlier answer."""
    position = 0
    while box := _BOX.search(text, position):
        content, position = box["unbraced"], box.end()
        if content is None:
            closing = _closing_brace(text, position)
            if closing is None:
                yield Span(box.start(), len(text), "")
                return
            content, position = text[position:closing].strip(), closing + 1
        if content:  # An empty box only repeats the instruction.
            yield Span(box.start(), position, content)


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return brace.start()
    return None


def _with_unit(text: str, span: Span) -> Span:
    """A unit often stands just outside the box."""
    following = text[span.end : span.end + _LONGEST_GAP].partition("\n")[0]
    unit = leading_unit(plain(re.sub(r"^\s*(?:\$|\\\))", "", following)))
    number = read_quantity(span.content) if unit else None
    return span._replace(content=f"{span.content} {unit}") if number and not number.unit else span


def _last_boxes(text: str, boxes: Sequence[Span]) -> list[str]:
    group = [_with_unit(text, box) for box in _last_group(text, boxes)]
    if not group:
        return []
    before = _NUMBER_BEFORE.search(text[: group[0].start][-_LONGEST_GAP:])
    after = _NUMBER_AFTER.match(text[group[-1].end :][:_LONGEST_GAP])
    return [*([before[1]] if before else []), *(box.content for box in group), *([after[1]] if after else [])]


def _last_group(text: str, spans: Sequence[Span]) -> list[Span]:
    """The last span, and those before it that are given together with it."""
    group = list(spans[-1:])
    for later, earlier in pairwise(reversed(spans[-_MOST_PARTS:])):
        if not _joins(text[earlier.end : later.start]):
            break
        group.append(earlier)
    return group[::-1]


def _joins(gap: str) -> bool:
    """Whether the text between two values lists them, and neither takes the first back nor builds on it."""
    gap = re.sub(r"\\[a-zA-Z]+|[^\S\n]+", " ", gap)
    if len(gap) > _LONGEST_GAP or _CORRECTION.search(gap):
        return False
    if _ALTERNATIVE.search(gap):
        return True
    if _CONCLUSION.search(gap) or re.search(r"[-+*/]\s*\d+\s*=", gap):
        return False
    words = _WORD.findall(gap)
    return len(words) <= 1 or (bool({"and", "while"} & set(words)) and not _SENTENCE_END.search(gap))


def _is_heading(line: str, has_text_below: bool, after_box: bool) -> bool:
    """Markdown's fourth level of headings has the same marker as an answer."""
    if _NUMBERED_HEADING.match(line):
        return True
    answer = _LEAD_IN.sub("", line, count=1)
    is_number = read_quantity(answer) is not None
    if after_box and (has_text_below or any(word.istitle() for word in _WORD.findall(answer))):
        return not is_number or bool(_WORD.search(answer)) or answer.endswith(".")
    return not is_number and (after_box or has_text_below) and (not answer or bool(_WORD.match(answer)))
