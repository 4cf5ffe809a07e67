"""The user's settings: any part of a plan, from a file, from `--set` or from Python, checked before data is read."""

import re
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, cast, get_origin

import yaml
from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from segwright.config import Config
from segwright.errors import InputError
from segwright.methods.protocols import Observer
from segwright.planning.plan import Plan
from segwright.plugins import list_plugins, load_plugin
from segwright.storage.formats import require_format
from segwright.storage.text import read_text

FORMAT = 1
_OTHER_NAMES = {"warmup-cosine": "cosine", "warm-up-cosine": "cosine"}
MAX_BYTES, MAX_VALUES, MAX_DEPTH = 200_000, 50_000, 16

Settings = dict[str, Any]
"""Plain values by dotted key, such as `optimizer.lr`."""


def setting_fields(model: type[Config], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Config):
            yield from setting_fields(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


FIELDS = {key: field for key, field in setting_fields(Plan) if key != "others"}
_SECTIONS = {key.partition(".")[0] for key in FIELDS if "." in key}
_OBSERVERS = {name for name in _SECTIONS if issubclass(cast(type, Plan.model_fields[name].annotation), Observer)}
OBSERVING = {key for key in FIELDS if key.partition(".")[0] in _OBSERVERS}
"""The settings that change no weight."""


class _Loader(yaml.SafeLoader):
    """PyYAML would keep the last of two equal keys in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value).lower()) in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


def read_settings(path: Path) -> Settings:
    return validate_settings(read_tree(path), f"{path}: ")


def read_tree(path: Path) -> dict[Any, Any]:
    tree = _parsed(read_text(path, MAX_BYTES), str(path)) or {}
    if not isinstance(tree, dict):
        raise InputError(f"{path}: must hold lines of the form `key: value`. `segwright plan` writes an example.")
    require_format(path, tree.pop("format", FORMAT), FORMAT)
    return tree


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """From `KEY=VALUE`. A value is YAML; a list may do without its brackets."""
    settings = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not text.strip():
            raise InputError(f"--set {assignment}: has no value. Write KEY=VALUE.")
        text = re.sub(r"(?<![\"'])#[0-9a-fA-F]{3,6}", r'"\g<0>"', text)  # a colour, not a comment
        is_bare_list = "," in text and text.strip()[0] not in "[{"
        settings[key] = _parsed(f"[{text.strip().strip('()')}]" if is_bare_list else text, f"--set {assignment}")
    return settings


def switches(others: Iterable[str] = ()) -> dict[str, str]:
    """The setting for each name that `--with` takes."""
    keys = [*FIELDS, *(f"{name}.enabled" for name in others)]
    return {key.removesuffix(".enabled").replace("_", "-"): key for key in keys if key.endswith(".enabled")}


def turned_on(methods: Iterable[str]) -> Settings:
    """From the names that `--with` takes."""
    known = switches(list_plugins("methods"))
    names = [name.strip().lower().replace("_", "-") for given in methods for name in given.split(",")]
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"--with {unknown[0]}: is not a method. Give one of {', '.join(known)}.")
    return {known[name]: True for name in names}


def validate_settings(
    tree: Mapping[Any, Any], where: str, prefix: str = "", known: Mapping[str, FieldInfo] | None = None
) -> Settings:
    """Against the plan's fields, unless others are `known`."""
    settings: Settings = {}
    for name, value in tree.items():
        key = prefix + str(name).strip().lower().replace("-", "_")
        fields = known or _fields_for(key)
        is_section = any(field.startswith(f"{key}.") for field in fields)
        if key in fields:
            new = {key: _value(key, fields[key], value, where)}
        elif is_section and isinstance(value, Mapping | None):
            new = validate_settings(value or {}, where, f"{key}.", known)
        elif is_section:
            parts = ", ".join(field for field in fields if field.startswith(f"{key}."))
            raise InputError(f"{where}'{key}' is a group of settings. Set one of {parts}.")
        else:
            near = get_close_matches(key, fields, 1) or [field for field in known or FIELDS if key in field]
            listed = f"Give one of {', '.join(known)}." if known else "`segwright plan` writes them all to a file."
            remedy = f"Did you mean '{near[0]}'?" if near else listed
            raise InputError(f"{where}'{key}' is not a setting. {remedy}")
        if twice := settings.keys() & new.keys():
            raise InputError(f"{where}'{min(twice)}' is given twice. Keep one.")
        settings |= new
    return settings


def _fields_for(key: str) -> Mapping[str, FieldInfo]:
    """Another package's method is imported only when a setting names it."""
    section = key.partition(".")[0]
    if section in Plan.model_fields or section not in list_plugins("methods"):
        return FIELDS
    return dict(setting_fields(load_plugin("methods", section), f"{section}."))


def observed_by(plan: Plan, settings: Settings) -> Plan:
    """The plan with those of the settings that only observe."""
    return Plan.model_validate(
        nest_settings(flatten_plan(plan) | {key: settings[key] for key in OBSERVING & settings.keys()})
    )


def flatten_plan(plan: Plan) -> Settings:
    flat: Settings = {}
    for name, value in as_tree(plan).items():
        flat |= {f"{name}.{key}": part for key, part in value.items()} if isinstance(value, dict) else {name: value}
    return flat


def as_tree(plan: Plan) -> dict[str, Any]:
    """As a settings file has it."""
    return plan.model_dump(mode="json", exclude={"others"}) | plan.others


def nest_settings(settings: Settings) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        home = tree if key in FIELDS else tree.setdefault("others", {})
        (home.setdefault(section, {}) if section else home)[name] = value
    return tree


def _value(key: str, field: FieldInfo, value: Any, where: str) -> Any:
    kind: Any = Annotated[field.annotation, *field.metadata] if field.metadata else field.annotation
    adapter = TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False))
    if isinstance(value, bool) and field.annotation not in (bool, bool | None):
        raise InputError(f"{where}{key} cannot be {str(value).lower()}: it is not a switch. Give it a value.")
    if isinstance(value, str | int | float) and get_origin(field.annotation) is tuple:
        value = [value]
    elif isinstance(value, str) and value.lower() == "none":
        value = None
    elif isinstance(value, str) and "Literal" in str(field.annotation):
        value = value.lower().replace("_", "-")
        value = _OTHER_NAMES.get(value, value)
    elif isinstance(value, int | float) and "tuple[" in str(field.annotation):
        value = [value]
    try:
        return adapter.dump_python(adapter.validate_python(value), mode="json")
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{where}{key} cannot be {first['input']!r:.60}: {first['msg']}.") from error


def _parsed(text: str, where: str) -> Any:
    try:
        _require_small(text, where)
        return yaml.load(text, _Loader)
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark and "\n" in text else ""
        raise InputError(f"{where}: is not valid YAML{line} ({error.problem}). Correct it.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{where}: is not valid YAML ({str(error).splitlines()[0]}). Correct it.") from error


def _require_small(text: str, where: str) -> None:
    """Counted before anything is built, with each alias as large as what it names: a few lines can name billions."""
    open_parts: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    values = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            open_parts.append((event.anchor, values))
            sizes[event.anchor] = MAX_VALUES  # until it ends, an alias to it would hold itself
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_parts.pop()
            sizes[anchor] = values - before + 1
        if len(open_parts) > MAX_DEPTH or values > MAX_VALUES:
            raise InputError(
                f"{where}: is past the limit of {MAX_DEPTH} levels of nesting or {MAX_VALUES:,} values. "
                "Check that it holds settings: `segwright plan` writes an example."
            )
