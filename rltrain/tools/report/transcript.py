"""The turns of saved episodes as the page shows them, with their tool calls, and without the model."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from json import dumps
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer

from rlgym.text.tools.calls import LLAMA, QWEN
from rltrain.redaction import redact
from rltrain.runs import turns
from rltrain.tools.report.run import Json, ReportedRun

_MAX_CALLS, _MAX_CALL_CHARACTERS = 10, 1000
"""Of the list under a turn. Its text has them too."""
_END_TOKEN = re.compile(r"<[^<>]{1,40}>\Z")


class Transcriber:
    """Turns token ids into the page's turns, with the run's tokenizer if that can be found."""

    def __init__(self, run: ReportedRun) -> None:
        self.tokenizer = _find_tokenizer(run)
        added = self.tokenizer.get_added_tokens_decoder().values() if self.tokenizer else ()
        self.special = [token.content for token in added if token.special]
        # A format of the user's own is code, which a report never runs. Its calls stay in the turn's text.
        known = {"auto": [QWEN, LLAMA], "qwen": [QWEN], "llama": [LLAMA]}
        counts_calls = any(name.endswith("tools/calls") for row in run.rows for name in row)
        has_tools = counts_calls or run.settings.get("rollout.function")
        self._formats = known.get(str(run.settings.get("agent.call_format")), []) if has_tools else []

    def decode(self, ids: list[int]) -> str:
        if self.tokenizer is None:
            return " ".join(map(str, ids))
        return str(self.tokenizer.decode(ids, skip_special_tokens=False))

    def for_page(self, transcript: Sequence[turns.Turn], shorten: bool) -> list[Json]:
        """A turn of the policy lists its `calls`, and what answers them has the role `tool`."""
        shown: list[Json] = []
        for turn in transcript:
            role, text = turn["role"], redact(turn["text"])
            is_result = role == "environment" and shown and "calls" in shown[-1]
            shown.append({"role": "tool" if is_result else role, "text": text})
            if role == "policy" and (calls := self._calls(text)):
                shown[-1]["calls"] = calls
        if shorten:
            shown = turns.shortened(shown)
        for one in shown:
            if "calls" in one:
                limit = min(_MAX_CALL_CHARACTERS, 200 + len(one["text"]))
                one["calls"] = [turns.clip(call, limit) for call in one["calls"]]
        return shown

    def _calls(self, text: str) -> list[str]:
        calls = next((calls for form in self._formats if (calls := form.parse(_END_TOKEN.sub("", text))[1])), [])
        if turns.is_clipped(text):  # The gap may be what broke a call.
            calls = [call for call in calls if not call.problem]
        written = (call.problem or f"{call.name}({dumps(call.arguments, ensure_ascii=False)})" for call in calls)
        return list(written)[:_MAX_CALLS]


def _find_tokenizer(run: ReportedRun) -> Tokenizer | None:
    for path in _tokenizer_files(run):
        with suppress(Exception):  # The library raises nothing narrower for a missing or damaged file.
            return Tokenizer.from_file(str(path))
    return None


def _tokenizer_files(run: ReportedRun) -> Iterator[Path]:
    """Never downloads."""
    model = str(run.settings.get("model.path"))
    yield run.folder.tokenizer
    for folder in (run.folder.path / "model", Path(model)):
        yield folder / "tokenizer.json"
    with suppress(ValueError, OSError):  # Not a Hub name.
        if isinstance(cached := try_to_load_from_cache(model, "tokenizer.json"), str):
            yield Path(cached)
