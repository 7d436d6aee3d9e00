"""Questions to answer with the help of a search tool."""

import re
import unicodedata

from rlgym.scoring.answers import tagged_answer
from rlgym.scoring.numbers import as_text
from rlgym.text.env import Message, Task, TextEnv, with_instruction
from rlgym.text.tools.search import Search, check_settings

_WORD = re.compile(r"(?<!\w)-?\d+(?:\.\d+)?(?!\w)|[^\W_]+(?:[+#]+(?!\w))?")
_IGNORED = re.compile(r"[\u0300-\u036f'\u2019]|(?<=\d),(?=\d{3})|(?<=[^\W\d])\.(?!\d)")


class SearchAndAnswer(TextEnv):
    """Scores 1 when the last `<answer>` tags hold one of the right answers, but for case, punctuation and articles."""

    def __init__(self, corpus: str, results: int = 3) -> None:
        check_settings(corpus, results)
        self.corpus, self.results = corpus, results

    def prompt(self, task: Task) -> list[Message]:
        instruction = "Search as often as you need. End with a short answer between <answer> and </answer>."
        return with_instruction(task.messages, instruction, unless=["<answer>"])

    def tools(self, task: Task) -> list[Search]:
        return [Search(self.corpus, self.results)]

    def check(self, task: Task) -> None:
        _accepted(task)

    def score(self, response: str, task: Task) -> float:
        given = set(map(_normalised, tagged_answer(response)))
        return float(bool(given) and given <= _accepted(task))


def _accepted(task: Task) -> set[str]:
    """The answer is a text or a number, a list of them, or either under the key `target`."""
    given = task.answer.get("target") if isinstance(task.answer, dict) else task.answer
    answers = given if isinstance(given, list | tuple) else [given]
    accepted = {_normalised(as_text(answer)) for answer in answers} - {""}
    if not accepted or not all(isinstance(answer, str | int | float) for answer in answers):
        raise ValueError(f"the answer should be a text or a list of texts, not {task.answer!r:.40}")
    return accepted


def _normalised(text: str) -> str:
    """A number keeps its sign and its point, and an answer such as "A" or "%" is not reduced to nothing."""
    words = _WORD.findall(_IGNORED.sub("", unicodedata.normalize("NFKD", text).casefold()))
    # A last word is no article: "vitamin A" is not "vitamin".
    return " ".join([word for word in words[:-1] if word not in ("a", "an", "the")] + words[-1:]) or text.strip()
