"""An example's text for the log, with a word before each line that says whether it is trained."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from rltrain.learning.examples import ExampleTokens, prompt_length
from rltrain.models.chat_masks import MaskedTokens
from rltrain.runs.display import excerpt, with_repeats_counted

_MOST_SEGMENTS, _MOST_SPANS, _MOST_LINES, _WIDTH = 3, 12, 30, 2000

Decode = Callable[[list[int]], str]


def show_example(tokens: ExampleTokens, decode: Decode) -> str:
    """A line break in the text is written out, since a line also ends where the mask changes."""
    lines = []
    for name, side in zip(("chosen", "rejected") if len(tokens) == 2 else ("trained",), tokens, strict=True):
        for number, segment in enumerate(side[:_MOST_SEGMENTS], 1):
            if len(side) > 1:
                lines.append(f"  Segment {number} of {len(side)}, since a later prompt rewrites the earlier turns:")
            has_shown_prompt = name == "rejected" and len(side) == 1 and len(tokens[0]) == 1
            lines += _segment_lines(segment, prompt_length(side) * has_shown_prompt, name, decode)
        total, trained = (sum(int(count(one.loss_mask)) for one in side) for count in (len, np.count_nonzero))
        lines.append(f"  {'':8} | ({trained:,} of {total:,} tokens are in the loss)")
    return "\n".join(lines)


def _segment_lines(segment: MaskedTokens, start: int, name: str, decode: Decode) -> list[str]:
    ids, mask = segment.token_ids[start:], segment.loss_mask[start:]
    spans = []
    for begin, end in pairwise([0, *(np.flatnonzero(np.diff(mask)) + 1), len(ids)]):
        *broken, last = with_repeats_counted(decode(ids[begin:end].tolist())).split("\n")
        texts = [excerpt(text, _WIDTH) for text in (*(text + "\n" for text in broken), last) if text] or [""]
        spans.append([f"  {name if mask[begin] else 'given':8} | {text}" for text in texts])
    shown = [_ends(span) for span in spans]
    if len(shown) > _MOST_SPANS:
        shown[_MOST_SPANS - 2 : -2] = [[f"  {'':8} | ({(len(shown) - _MOST_SPANS) // 2:,} more turns)"]]
    return [line for span in shown for line in span]


def _ends(lines: list[str]) -> list[str]:
    if (more := len(lines) - _MOST_LINES) < 2:
        return lines
    return [*lines[: _MOST_LINES // 2], f"  {'':8} | ({more:,} more lines)", *lines[-_MOST_LINES // 2 :]]
