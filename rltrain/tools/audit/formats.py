"""The formats in which a reward may want its answer: the usual ones, the prompt's, and those of its own code."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

_REASONING = "Let me work this out."
_MARKER = re.compile(r"</?[\w:-]+>|\\[a-z]+|[^\W\d_]+|[^\w\s]{2,}")
_TAG = re.compile(r"</?[A-Za-z_][\w:-]*>")
_NO_PART_OF_A_RESPONSE = re.compile(r"</?(?:image|tool_call|tool_response|tools)>")
_PLACE = re.compile(r"\((?:\?P<\w+>|(?!\?))(?:\\.|\[(?:\\.|[^\]])*\]|\([^()]*\)|[^()\\])*\)|(?:\.|\\[dwS])[*+]\??")
_MOST_KEYS, _MOST_LABELS, _MOST_LITERALS = 4, 4, 48


@dataclass(frozen=True)
class Format:
    """The text around an answer."""

    before: str = ""
    after: str = ""
    quotes: bool = False
    """Whether the answer is written as a JSON string."""
    from_code: bool = field(default=False, compare=False)

    def write(self, answer: str) -> str:
        return self.before + (json.dumps(answer, ensure_ascii=False) if self.quotes else answer) + self.after

    def around(self, inner: "Format") -> "Format":
        return Format(self.before + inner.before, inner.after + self.after, inner.quotes)

    def is_named_in(self, prompt: str) -> bool:
        """Whether the prompt has all of its tags, commands and words."""
        text = f"{self.before} {self.after}".replace(_REASONING, "").replace("</", "<")
        if is_json := '{"' in text:
            text = re.sub(r'[{}":,]', " ", text)
        prompt = prompt.replace("</", "<").casefold()
        has_markers = all(marker.casefold() in prompt for marker in _MARKER.findall(text))
        return has_markers and (not is_json or "json" in prompt or '{"' in prompt)


BARE = Format()
_BOXED, _HASHES, _LABELLED = Format("\\boxed{", "}"), Format("#### "), Format("Answer: ")
_TAGGED, _JSON = Format("<answer>", "</answer>"), Format('{"answer": ', "}", quotes=True)
_THOUGHT = Format(f"<think>\n{_REASONING}\n</think>\n\n")
_FENCES = [Format(f"```{language}\n", "\n```") for language in ("python", "sql", "json")]
MARKED = [_HASHES, _BOXED, _TAGGED, *_FENCES]
"""Those that no prompt names by accident."""
_OTHERS = [
    _LABELLED,
    Format("The answer is ", "."),
    Format("Final answer: "),
    Format("(", ")"),
    Format("$", "$"),
    Format("```\n", "\n```"),
    Format("<tool_call>\n", "\n</tool_call>"),
    Format(f"{_REASONING}\n"),
]


def candidates(prompt: str, literals: Sequence[str]) -> list[Format]:
    """The likeliest first. `prompt` is all that the model is told."""
    tags = [tag for tag in dict.fromkeys(_TAG.findall(prompt)) if not _NO_PART_OF_A_RESPONSE.fullmatch(tag)]
    outer = [BARE, *_in_tags(tags), _THOUGHT, *_in_tags(["<think>", "</think>", "<answer>", "</answer>"]), _TAGGED]
    usual = [*MARKED, BARE, *(one.around(inner) for one in outer for inner in (BARE, _BOXED)), *_OTHERS]
    usual += [_THOUGHT.around(inner) for inner in (_HASHES, _LABELLED, _TAGGED, *_FENCES[:2])]
    usual += [*_in_json(prompt), *_after_labels(prompt)]
    own = [replace(one, from_code=True) for one in _of_literals(literals)]
    named = [one for one in usual if one.is_named_in(prompt)]
    return list(dict.fromkeys([*named, *usual, *own]))


def _in_tags(tags: Sequence[str]) -> Iterator[Format]:
    """Tags in the order that they are named, with the answer in the last pair or after it, in the usual spacings."""
    opening = [tag for tag in tags if not tag.startswith("</")][-4:]
    closing = {tag: f"</{tag[1:]}" for tag in opening}
    if len(opening) > 2 and not {closing[tag] for tag in opening[:2]} & set(tags):  # Such as <start> and <end>.
        closing[opening[0]] = opening.pop(1)
    if not opening:
        return
    for inside, between, end in [("", "", ""), ("", "\n", ""), ("", " ", ""), ("\n", "\n", ""), ("\n", "\n", "\n")]:
        *earlier, last = [Format(tag + inside, inside + closing[tag]) for tag in opening]
        before = "".join(pair.write(_REASONING) + between for pair in earlier)
        yield Format(before + last.before, last.after + end)
    yield Format(f"{before}{last.write(_REASONING)}\n")


def _in_json(prompt: str) -> Iterator[Format]:
    asks = "json" in prompt.casefold() or '{"' in prompt
    keys = list(dict.fromkeys(re.findall(r"""["'`]([A-Za-z_]\w*)["'`]""", prompt) if asks else ()))[-_MOST_KEYS:]
    yield from (_JSON, replace(_JSON, quotes=False), _FENCES[-1].around(_JSON))
    for key in keys:
        for fields in ("", "".join(f'"{other}": "{_REASONING}", ' for other in keys if other != key)):
            quoted = Format(f'{{{fields}"{key}": ', "}", quotes=True)
            yield from (quoted, replace(quoted, quotes=False), _FENCES[-1].around(quoted))


def _after_labels(prompt: str) -> Iterator[Format]:
    for label in list(dict.fromkeys(re.findall(r"[A-Z]\w*(?: \w+)?:", prompt)))[-_MOST_LABELS:]:
        yield Format(f"{label} ")


def _of_literals(literals: Sequence[str]) -> Iterator[Format]:
    yield from _in_tags(list(dict.fromkeys(tag for text in literals for tag in _TAG.findall(text))))
    # Patterns and markers before plain words, which are mostly the keys of dicts.
    for text in sorted(literals, key=lambda text: text.isidentifier() and text.islower())[:_MOST_LITERALS]:
        if places := list(_PLACE.finditer(text)):
            place = ([one for one in places if one[0].startswith("(")] or places)[-1]
            yield Format(_matching(text[: place.start()]), _matching(text[place.end() :]))
        elif re.fullmatch(r"[^\w\s]+", text):
            yield Format(text, text[::-1].translate(str.maketrans("([{<", ")]}>")))
        yield Format(f"{text.strip()} ")


def _matching(pattern: str) -> str:
    """A text that a simple regular expression matches."""
    pattern = re.sub(r"\(\?[a-z]+\)|\(\?<?[!=][^()]*\)|\\[AZb]|\(\?:|\|[^()]*(?=\))", "", pattern)
    pattern = re.sub(r"(?:(?<!\\)\.|\[\^[^\]]*\]|\[\\s\\S\])[*+]\??", _REASONING.rstrip("."), pattern)
    pattern = re.sub(r"\\s[*+?]?", " ", pattern).replace("\\n", "\n")
    pattern = re.sub(r"(?<!\\)\[(\\?.)[^\]]*\]", r"\1", pattern)
    return re.sub(r"\\(.)|[$^()?*+]", lambda found: found[1] or "", pattern)
