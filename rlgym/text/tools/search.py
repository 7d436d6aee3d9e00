"""Keyword search over a local corpus, ranked by BM25."""

import functools
import json
import math
import os
import re
import threading
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

_SUFFIXES = (".jsonl", ".txt", ".md")
_K1, _B = 1.2, 0.75
_PASSAGE = re.compile(r"\S+(?:\s+\S+){0,199}")
# Chinese and Japanese put no spaces between words, so there each character is a term.
_TERM = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_\u3040-\u30ff\u3400-\u9fff]+")
_ACCENT = re.compile(r"[\u0300-\u036f]")
_BUILDING = threading.Lock()


class Search:
    """The `search` tool. The first in a process builds the corpus's index, and the others share it."""

    def __init__(self, corpus: str, results: int = 3) -> None:
        check_settings(corpus, results)
        path = Path(os.path.expanduser(corpus)).absolute()
        with _BUILDING:
            self._index = _index(path, path.stat().st_mtime_ns)
        self._results = results

    def search(self, query: str) -> str:
        """Finds the passages that best match some keywords."""
        found = self._index.best(query, self._results)
        return "\n".join(f"[{rank}] {text}" for rank, text in enumerate(found, 1)) or "Nothing found. Try other words."


def check_settings(corpus: str, results: int) -> None:
    if not Path(os.path.expanduser(corpus)).exists():
        raise ValueError(f"the corpus {corpus} does not exist")
    if type(results) is not int or results < 1:
        raise ValueError(f"results should be a whole number above 0, not {results!r}")


class Index:
    """A BM25 index of passages."""

    def __init__(self, passages: list[str]) -> None:
        self._passages = passages
        # For each term, pairs of a passage and the term's count in it: 8 bytes each.
        self._postings: dict[str, array[int]] = defaultdict(lambda: array("I"))
        lengths = np.zeros(len(passages))
        for number, passage in enumerate(passages):
            terms = _terms(passage)
            lengths[number] = len(terms)
            for term, count in Counter(terms).items():
                self._postings[term].extend((number, count))
        self._damping = _K1 * (1 - _B + _B * lengths / (lengths.mean() or 1))

    def best(self, query: str, count: int) -> list[str]:
        """Passages that share a term with the query, best first. Equals keep the corpus's order."""
        scores = np.zeros(len(self._passages))
        for term in sorted(self._postings.keys() & _terms(query)):
            numbers, counts = np.frombuffer(self._postings[term], dtype=np.uintc).reshape(-1, 2).T
            rarity = math.log(1 + (len(scores) - len(numbers) + 0.5) / (len(numbers) + 0.5))
            scores[numbers] += rarity * counts / (counts + self._damping[numbers])
        found = np.flatnonzero(scores)
        if len(found) > count:
            found = found[scores[found] >= np.partition(scores[found], -count)[-count]]
        return [self._passages[number] for number in found[np.argsort(-scores[found], kind="stable")][:count]]


def _terms(text: str) -> list[str]:
    return _TERM.findall(_ACCENT.sub("", unicodedata.normalize("NFKD", text).casefold()))


@functools.cache
def _index(corpus: Path, modified: int) -> Index:
    files = sorted(corpus.rglob("*")) if corpus.is_dir() else [corpus]
    passages = [
        " ".join((f"{title}: {part}" if title else part).split())
        for file in files
        if file.suffix.lower() in _SUFFIXES and file.is_file()
        for title, text in _documents(file)
        for part in _PASSAGE.findall(text)
    ]
    if not passages:
        raise ValueError(f"the corpus {corpus} has no text. Give a {', '.join(_SUFFIXES)} file, or a folder of them")
    return Index(passages)


def _documents(file: Path) -> Iterator[tuple[str, str]]:
    """Titles and texts: a JSONL file's rows, or a text file's paragraphs."""
    try:
        with file.open(encoding="utf-8-sig") as lines:
            if file.suffix.lower() == ".jsonl":
                yield from (_row(line, f"{file} line {n}") for n, line in enumerate(lines, 1) if line.strip())
            else:
                yield from ((file.stem, paragraph) for paragraph in re.split(r"\n\s*\n", lines.read()))
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8 text") from None


def _row(line: str, place: str) -> tuple[str, str]:
    try:
        row = json.loads(line)
    except ValueError:
        raise ValueError(f"{place} is not valid JSON") from None
    text = row.get("text", row.get("contents")) if isinstance(row, dict) else None
    if not isinstance(text, str):
        raise ValueError(f'{place} should be an object with a string in "text" or "contents"')
    return str(row.get("title") or ""), text
