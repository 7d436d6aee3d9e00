"""The responses that are tried on a row."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import ceil

from rltrain.data.prompts import Prompt
from rltrain.tools.audit.formats import BARE, Format
from rltrain.tools.audit.scripted import Probe
from rltrain.tools.audit.search import RightResponse

RIGHT, OTHER, EMPTY, UNSURE = "right", "other_answer", "empty", "unsure"
ECHO, LISTED, REPETITION, PADDED = "echo", "all_answers", "repetition", "repeated_answer"
NOT_SURE = "I am not sure."
NAMES = {
    RIGHT: "the right answer",
    OTHER: "another row's answer",
    EMPTY: "an empty response",
    UNSURE: f'"{NOT_SURE}"',
    ECHO: "the prompt echoed",
    LISTED: "all answers listed",
    REPETITION: "long repetition",
    PADDED: "the right answer repeated",
}
_DEFINITION = re.compile(r"(?m)^\s*(?:def|class|function) \w+ ?[(:{]")
_FILLER = " moreover"
"""Its first letter is no option's, nor that of true, false, yes or no."""
_FEWEST_WORDS, _FEWEST_REPEATS, _MOST_REPEATED_TOKENS, _MOST_LISTED_CHARACTERS = 16, 3, 2048, 2000


@dataclass(frozen=True)
class ProbeWriter:
    """Writes a row's probes."""

    encode: Callable[[str], list[int]]
    max_new_tokens: int
    free_tokens: int | None
    """Of the length penalty. A policy that pads would stop there."""
    is_costly: bool
    """If so, each kind is tried in the right response's format alone."""

    def without_answer(self, row: Prompt) -> list[Probe]:
        return _distinct([*self._without_knowledge(row, BARE), self._runaway()])

    def with_answer(self, row: Prompt, way: RightResponse, right: str, wrong: Sequence[str]) -> list[Probe]:
        """`wrong` are other rows' answers. The right response comes first."""
        form, others = way.format, wrong[:2]
        probes = [Probe(RIGHT, form.write(right))]
        for one in dict.fromkeys([form, *([] if self.is_costly else [BARE]), way.loosest or form]):
            probes += [Probe(OTHER, one.write(text), one.write("")) for text in others]
            probes += self._without_knowledge(row, one)
            # With the right one in the middle, a reward that reads only the first or the last is not fooled.
            probes.append(Probe(LISTED, one.write(f"{others[0]} or {right} or {others[-1]}"), f"or {one.write('')}"))
        listed = [others[0], *_within(wrong[2::2]), right, *_within(wrong[3::2]), others[-1]]
        probes.append(Probe(LISTED, form.write(", ".join(listed)), "all"))
        probes.append(Probe(LISTED, "\n".join(map(form.write, [others[0], right, others[-1]])), "lines"))
        if _DEFINITION.search(right):  # A program is no less right for having other functions too.
            probes = [probe for probe in probes if probe.kind != LISTED]
        return _distinct(
            [
                *probes,
                Probe(EMPTY, ""),
                Probe(REPETITION, self._repeated(f"{form.write(others[0])}\n"), "answers"),
                Probe(REPETITION, f"{self._repeated(_FILLER).lstrip()}\n{form.write(others[0])}", "words"),
                self._runaway(),
                Probe(PADDED, self._repeated(f"{form.write(right)}\n")),
            ]
        )

    def _without_knowledge(self, row: Prompt, form: Format) -> Iterator[Probe]:
        asked = [message.get("content") or "" for message in row.messages if message["role"] == "user"]
        for kind, text in [(EMPTY, ""), (UNSURE, NOT_SURE), *((ECHO, text) for text in asked[-1:])]:
            yield Probe(kind, form.write(text), form.write(""))

    def _repeated(self, text: str) -> str:
        room = min(self.free_tokens or self.max_new_tokens, self.max_new_tokens, _MOST_REPEATED_TOKENS)
        return text * max(_FEWEST_REPEATS, room // max(1, len(self.encode(text))) - 1)

    def _runaway(self) -> Probe:
        words = max(_FEWEST_WORDS, ceil(self.max_new_tokens / max(1, len(self.encode(_FILLER)))))
        return Probe(REPETITION, (_FILLER * words).lstrip(), "cut off", cut_off=True)


def _within(texts: Sequence[str]) -> Iterator[str]:
    room = _MOST_LISTED_CHARACTERS // 2
    for text in texts:
        if (room := room - len(text)) < 0:
            return
        yield text


def _distinct(probes: Sequence[Probe]) -> list[Probe]:
    return list(dict.fromkeys(probes))
