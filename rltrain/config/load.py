"""Builds a `Config` from a preset, a YAML file or a dict, and `key=value` overrides, later ones winning."""

import os
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from rlgym.control.libraries import library_of
from rltrain.config import secrets, yaml_text
from rltrain.config.adapter import adopt_adapter
from rltrain.config.control import ControlConfig
from rltrain.config.control.defaults import fill_algorithm_defaults
from rltrain.config.identity import objects_of, settings_of
from rltrain.config.keys import flatten, leaves
from rltrain.config.objects import DATA_IS_NAMED, is_object, object_names, with_named_data
from rltrain.config.paths import absolute_code, make_paths_absolute
from rltrain.config.schema import Config
from rltrain.config.schema.evaluation import EvalSetConfig
from rltrain.config.schema.supervised import KIND_DEFAULTS
from rltrain.config.section import Section
from rltrain.config.stored import read_stored
from rltrain.errors import InputError, suggest

AnyConfig = Config | ControlConfig
Source = AnyConfig | Mapping[str, Any] | str | os.PathLike[str] | None
KINDS: dict[str, type[AnyConfig]] = {"language": Config, "sft": Config, "dpo": Config, "control": ControlConfig}

PRESETS = ("quickstart",)
_NOT_OFFERED = {"rollout.min_p": "training takes rollout.top_k and rollout.top_p. For evaluation, set eval.min_p."}


def load_config(source: Source, overrides: Sequence[str] = (), *, needs_data: bool = True) -> AnyConfig:
    """The checked config, with its paths absolute and its dependent defaults filled in.

    Without `needs_data`, a language run need name no data or environment: its caller brings prompts and rewards.
    """
    given = _given(source, overrides)
    if source is None and given.get("preset") is None:
        given = merge_settings(_stored_settings(given), given)
    given = secrets.resolve(_with_preset(given))
    schema = _schema_for(given)
    if schema is ControlConfig and any(object_names(given.get("data"))):
        raise InputError("data.train: a control run reads its episodes from files. Name them as format:path.")
    try:
        config = schema.model_validate(given, context=DATA_IS_NAMED)
    except ValidationError as error:
        raise InputError(_explain(error, schema)) from None
    if isinstance(config, ControlConfig):
        fill_algorithm_defaults(config, config.algorithm.name)
        config.enforce(config.rules())
    else:
        _complete_language(config, needs_data)
    make_paths_absolute(config)
    return config


def given_settings(source: Source, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The preset, the source and the overrides as one nested dict, unchecked."""
    return _with_preset(_given(source, overrides))


def _given(source: Source, overrides: Sequence[str]) -> dict[str, Any]:
    try:
        given = merge_settings({}, _read(source))
        for override in overrides:
            given = merge_settings(given, _parse_override(override))
        is_deep = _depth(given) > yaml_text.MAX_DEPTH  # Dots in keys, and aliases, nest further than the text does.
    except RecursionError:
        is_deep = True
    if is_deep:
        raise InputError(f"The settings are nested more than {yaml_text.MAX_DEPTH} deep.")
    return given


def _depth(value: Any) -> int:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if items is None else 1 + max(map(_depth, items), default=0)


def _with_preset(given: dict[str, Any]) -> dict[str, Any]:
    preset = given.pop("preset", None)
    return given if preset is None else merge_settings(_read_preset(preset), given)


def _schema_for(given: Mapping[str, Any]) -> type[AnyConfig]:
    env_id = given["env"].get("id") if isinstance(given.get("env"), dict) else None
    is_library = isinstance(env_id, str) and library_of(env_id)
    kind = str(given.get("kind") or ("control" if is_library else "language"))
    if kind not in KINDS:
        raise InputError(f'kind: there is no "{kind}". Use one of {", ".join(KINDS)}.')
    if is_library and kind != "control":
        raise InputError(f"env.id={env_id} needs kind=control.")
    return KINDS[kind]


def dump_config(config: AnyConfig) -> str:
    """As YAML, without `run.dir`, so that running the file starts a new run."""
    text = yaml_text.dump(_plain(config.model_dump(exclude={"run": {"dir"}})))
    if objects := objects_of(config):
        keys = "".join(f"#   {key}\n" for key in objects)
        return f"# This file cannot repeat the run by itself. These settings were Python objects:\n{keys}{text}"
    return text


def _plain(value: Any) -> Any:
    """In YAML's own types. JSON's would turn a key of 1 into text, and infinity into null."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return float(value) if isinstance(value, float) else to_jsonable_python(value)


def require_secrets(config: AnyConfig) -> None:
    """For a command that runs the user's code. One that only reads a run needs none."""
    for key, setting in settings_of(config).items():
        for secret in secrets.find(setting.value):
            if not secret:
                raise InputError(f"{key} names the environment variable {secret.variable}, which is not set.")


def fields(section: type[Section] = Config, prefix: str = "", nested: bool = False) -> Iterator[tuple[str, FieldInfo]]:
    """Every setting's dotted key and field. `nested` adds those inside a setting, as in `eval.datasets[].name`."""
    for name, field in section.model_fields.items():
        key = prefix + (field.alias or name)
        if isinstance(field.default, Section):
            yield from fields(type(field.default), f"{key}.", nested)
            continue
        yield key, field
        for item in get_args(field.annotation) if nested and get_origin(field.annotation) is not dict else ():
            if isinstance(item, type) and issubclass(item, Section):
                yield from fields(item, f"{key}[]." if get_origin(field.annotation) is list else f"{key}.", nested)


def _read(source: Source) -> Mapping[str, Any]:
    if source is None or isinstance(source, Mapping):
        return with_named_data(source or {}, reads_texts=True)
    if isinstance(source, Section):
        return with_named_data(_chosen_values(source), reads_texts=False)
    values = yaml_text.read(Path(source))
    if not isinstance(values, dict):
        raise InputError(f"{source} should hold settings, such as `model: {{path: ...}}`.")
    seen: dict[str, Any] = {}
    for key, value in leaves(values):
        if seen.setdefault(key, value) is not value and seen[key] != value:
            both = "" if secrets.is_secret(key, str(value)) else f", as {seen[key]!r:.60} and as {value!r:.60}"
            raise InputError(f"{source} gives {key} twice{both}. Keep one.")
    # A section whose lines are all commented out must not undo `section.key`.
    filled = {key.partition(".")[0] for key in seen if "." in key}
    return {key: value for key, value in values.items() if value is not None or key not in filled}


def _chosen_values(value: Any) -> Any:
    """A config object as a dict, less the defaults that nobody has touched."""
    if isinstance(value, list):
        return list(map(_chosen_values, value))
    if type(value) is dict:
        return {key: _chosen_values(item) for key, item in value.items()}
    if not isinstance(value, Section):
        return value
    return {
        field.alias or name: _chosen_values(item)
        for name, field in type(value).model_fields.items()
        if isinstance(item := getattr(value, name), Section)
        or name in (*value.model_fields_set, "kind")
        or is_object(item)
        or item != field.default
    }


def _read_preset(name: Any) -> dict[str, Any]:
    if name not in PRESETS:
        raise InputError(f'preset: there is no "{name}".{suggest(str(name), PRESETS)}')
    return dict(yaml_text.parse((resources.files(__package__) / f"{name}.yaml").read_text(encoding="utf-8")))


def _stored_settings(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """A command that names a run or a checkpoint, and nothing to train, starts from the settings stored there."""
    run = given.get("run")
    named = flatten(given)
    if not isinstance(run, dict) or "model.path" in named:
        return {}
    # A control fork gets its networks from the checkpoint, whatever it trains them on.
    is_fork = run.get("resume") not in (None, "auto", "never")
    if _schema_for(given) is ControlConfig and {"env.id", "data.train"} & set(named) and not is_fork:
        return {}
    stored = (Path(os.path.expanduser(str(run[key]))) / "config.yaml" for key in ("dir", "resume") if run.get(key))
    settings = read_stored(path) if (path := next(filter(Path.is_file, stored), None)) else {}
    if "data.epochs" in named and isinstance(settings.get("trainer"), dict):
        settings["trainer"].pop("steps", None)  # That would decide the length instead.
    if isinstance(settings.get("run"), dict) and settings["run"].get("resume") == "never":
        del settings["run"]["resume"]  # That was about starting the run.
    if settings.get("kind") == "control" and "env.id" in named and isinstance(env := settings.get("env"), dict):
        env["args"] = env.get("args") if env.get("id") == absolute_code(str(named["env.id"])) else {}
    return settings


def merge_settings(base: Mapping[str, Any], update: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in update.items():
        if isinstance(key, str) and "." in key:
            key, _, rest = key.partition(".")
            value = {rest: value}
        if isinstance(value, Mapping):
            old = merged[key] if isinstance(merged.get(key), Mapping) else {}
            # The keys of arguments are the user's own, dots and all.
            value = {**old, **value} if key in secrets.ARGUMENTS else merge_settings(old, value)
        merged[key] = _without_paths(value)
    return merged


def _without_paths(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_paths(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise InputError(f'"{override}" should be key=value, such as optim.lr=1e-5. A config file goes first.')
    field = dict(fields()).get(key)
    kind = field.annotation if field else None
    # Text is taken as typed: as YAML, "Answer: yes" would be a mapping and "####" a comment.
    is_text_list = get_origin(kind) is list and _takes_text(kind) and text.startswith("[")
    is_text = _takes_text(kind) and not is_text_list
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    if is_text and not is_quoted and text not in ("", "null"):
        return {key: text}
    try:
        return {key: yaml_text.parse(text, as_texts=is_text_list)}
    except ValueError as error:
        if secrets.is_secret(key, text):
            return {key: text}  # To be refused as one, and not repeated.
        raise InputError(f"{key}: cannot read {'it' if 'args' in key else repr(text)[:200]}: {error}.") from None


def _takes_text(kind: Any) -> bool:
    return kind is str or (get_origin(kind) is not dict and any(map(_takes_text, get_args(kind))))


def _explain(error: ValidationError, schema: type[AnyConfig]) -> str:
    settings = {key.replace("[]", ""): field for key, field in fields(schema, nested=True)}
    problems: dict[str, list[str]] = {}
    inputs = {}
    for problem in error.errors():
        parts = [part for part in problem["loc"] if isinstance(part, str)]
        if problem["type"] == "extra_forbidden":
            return _unknown_key(parts, problem["input"], list(settings), schema)
        # The location of a union's error ends in the name of one of its types.
        by_name = parts[:2] in (["env", "named"], ["model", "heads"])
        whole = ".".join(parts) in settings or problem["type"] == "model_type" or by_name
        key = ".".join(parts if whole else parts[:-1])
        message = "should hold settings" if problem["type"] == "model_type" else problem["msg"]
        problems.setdefault(key, []).append(message.removeprefix("Value error, ").removeprefix("Input "))
        inputs[key] = "" if problem["type"] == "missing" else f" (got {problem['input']!r:.60})"
    return "\n".join(f"{key}: {', or '.join(messages)}{inputs[key]}." for key, messages in problems.items())


def _unknown_key(parts: list[str], value: Any, known: list[str], schema: type[AnyConfig]) -> str:
    while isinstance(value, dict) and value:
        name, value = next(iter(value.items()))
        parts = [*parts, str(name)]
    key = ".".join(parts)
    if key in _NOT_OFFERED:
        return f"{key} is not offered: {_NOT_OFFERED[key]}"
    for kind, other in KINDS.items():
        if other is not schema and key in dict(fields(other)):
            return f"{key} is a setting of kind={kind} only."
    same_name = [other for other in known if other.rpartition(".")[2] == parts[-1]]
    hint = f" Did you mean {same_name[0]}?" if len(same_name) == 1 else suggest(key, [*known, "preset"])
    command = "rltrain settings control" if schema is ControlConfig else "rltrain settings"
    return f"{key} is not a setting.{hint or f' `{command}` lists them all.'}"


def _complete_language(config: Config, needs_data: bool) -> None:
    settings = settings_of(config)
    for section, name in settings.values():
        if getattr(section, name) is None is type(section).model_fields[name].default:
            section.fill(name, None)  # Null asks for the default.
    for key, value in KIND_DEFAULTS.get(config.kind, {}).items():
        if not (setting := settings[key]).is_chosen:
            setting.section.fill(setting.name, value)
    adopt_adapter(config.model)
    _add_test_set(config)
    config.enforce(config.rules(needs_data))
    lora = config.model.lora
    if lora.rank and lora.alpha is None:
        lora.fill("alpha", 2.0 * lora.rank)
    if config.rollout.only:
        config.rollout.save = True


def _add_test_set(config: Config) -> None:
    """`data.test` is the path of the evaluation set `test`, which `eval.datasets` may say more about."""
    data, datasets = config.data, config.eval.datasets
    if not data.test:
        return
    if not (dataset := next((dataset for dataset in datasets if dataset.name == "test"), None)):
        config.eval.datasets = [*datasets, dataset := EvalSetConfig(name="test")]
    dataset.path = data.test
    if data.subset and not dataset.subset and set(data.test) <= set(data.train):
        dataset.subset = data.subset
    data.fill("test", [])
