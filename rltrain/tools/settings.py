"""`rltrain settings`: every setting as Markdown. Its output is docs/settings.md and docs/control-settings.md."""

import json
from collections.abc import Callable
from typing import Any

from pydantic.fields import FieldInfo

from rltrain.config.control import ControlConfig
from rltrain.config.control.defaults import algorithm_defaults
from rltrain.config.load import fields
from rltrain.config.schema import Config
from rltrain.config.schema.supervised import KIND_DEFAULTS
from rltrain.config.section import Section

_INTRODUCTION = """\
# Settings

<!-- Generated from rltrain/config/schema/: uv run rltrain settings > docs/settings.md -->

```
python -m rltrain.main_ppo [CONFIG.yaml] [key=value ...]
```

Settings come from the defaults below, then `preset=quickstart` if it is given, then the file, then the overrides. With
no arguments at all, the preset applies. Lists and mappings are written as YAML: `'rollout.stop=["\\n\\n"]'`. Relative
paths start from the current folder. An unknown key, or one that would have no effect, is refused. A default
with kinds in brackets is for those.
"""
_CONTROL_INTRODUCTION = """\
# Settings of control runs

<!-- Generated from rltrain/config/control/: uv run rltrain settings control > docs/control-settings.md -->

They are given as [a language run's](settings.md) are. Where a default names algorithms, the others refuse the setting.
"""


def render() -> str:
    return _render(Config, _INTRODUCTION, _default_by_kind)


def render_control() -> str:
    return _render(ControlConfig, _CONTROL_INTRODUCTION, _default_by_algorithm)


def _render(schema: type[Section], introduction: str, default: Callable[[str, FieldInfo], str]) -> str:
    rows: dict[str, list[str]] = {}
    for key, field in fields(schema, nested=True):
        section, meaning = key.partition(".")[0] if "." in key else "General", " ".join(str(field.description).split())
        rows.setdefault(section, []).append(f"| `{key}` | {default(key, field)} | {meaning} |")
    lines = [introduction.rstrip()]
    for section, members in rows.items():
        lines += ["", f"## {section}", "", "| Key | Default | Meaning |", "|---|---|---|", *members]
    return "\n".join(lines)


def _default(key: str, field: FieldInfo) -> str:
    return "" if field.is_required() else _shown(field.default)


def _default_by_kind(key: str, field: FieldInfo) -> str:
    return "; ".join(filter(None, [_default(key, field), _by_name(key, KIND_DEFAULTS)]))


def _default_by_algorithm(key: str, field: FieldInfo) -> str:
    return _by_name(key, algorithm_defaults()) or _default(key, field)


def _by_name(key: str, table: dict[str, dict[str, Any]]) -> str:
    """Each default that the table has for the key, with the kinds or algorithms that have it."""
    names: dict[str, list[str]] = {}
    for name, defaults in table.items():
        if key in defaults:
            names.setdefault(_shown(defaults[key]), []).append(name)
    return "; ".join(f"{value} ({', '.join(same)})".lstrip() for value, same in names.items())


def _shown(value: Any) -> str:
    return "" if value in (None, [], {}) else f"`{value if isinstance(value, str) else json.dumps(value)}`"
