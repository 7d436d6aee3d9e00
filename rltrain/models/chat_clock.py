"""Stops the clock that a chat template reads, so that a prompt has the same tokens on any day."""

import re
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

# transformers 5.25 passes a template nothing that can be called, so its `strftime_now` is hidden by a macro.
_MACRO = (
    "{%% macro strftime_now(format) %%}{%% for part in format.split('%%%%') %%}{%% set now = namespace(text=part) %%}"
    "{%% for code, value in %r %%}{%% set now.text = now.text.replace(code, value) %%}{%% endfor %%}"
    "{{ now.text }}{{ '' if loop.last else '%%' }}{%% endfor %%}{%% endmacro %%}\n"
)


@lru_cache(maxsize=16)
def at_time(template: str, now: datetime) -> str:
    """The template, with a `strftime_now` that always formats `now`."""
    if "strftime_now" not in template:
        return template
    codes = []
    for code in sorted(set(re.findall(r"%[-_0^#:]?[A-Za-z]", template))):
        with suppress(ValueError):  # Jinja's own `{%if` looks like a code, and Windows refuses unknown ones.
            codes.append((code, now.strftime(code)))
    return _MACRO % codes + template
