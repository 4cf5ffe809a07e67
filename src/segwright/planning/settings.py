"""Read the user's settings from a file, from `--set` or from Python, and validate them before any data is read."""

import re
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Annotated, Any, get_origin

import yaml
from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from segwright.choices import build_config, flatten_settings, nest_settings
from segwright.config import Config
from segwright.errors import InputError
from segwright.methods.base import Observer, built_in_methods
from segwright.networks.selection import NetworkSettings
from segwright.planning.plan import Plan, find_planning
from segwright.plugins import iterate_tasks, list_plugins, load_plugin
from segwright.storage.formats import require_format
from segwright.storage.text import read_text

FORMAT = 1
MAX_VALUES = 50_000
MAX_DEPTH = 16

Settings = dict[str, Any]
"""Plain values by dotted key, such as `optimizer.lr`."""
Fields = Mapping[str, FieldInfo]
"""The type and default of each setting, by dotted key."""


def setting_fields(model: type[Config], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield the dotted key and the field of each setting in a config, including those in its sections."""
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Config):
            yield from setting_fields(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


@cache
def _shared_fields() -> dict[str, FieldInfo]:
    fields = dict(setting_fields(Plan)) | dict(setting_fields(NetworkSettings))
    del fields["others"]
    for name, method in built_in_methods().items():
        fields.update(setting_fields(method, f"{name}."))
    return fields


def all_setting_fields() -> dict[str, FieldInfo]:
    """Return the settings of `train` and `plan`: the shared ones, the built-in methods' and every task's."""
    fields = dict(_shared_fields())
    for _, task in iterate_tasks():
        fields |= {key: field for key, field in setting_fields(task.planning.settings) if key not in fields}
    return fields


def find_fields(key: str) -> Fields:
    """Return the fields to look a key up in. A plug-in is imported only if no built-in section has the key."""
    section = key.partition(".")[0]
    if section in {name.partition(".")[0] for name in _shared_fields()}:
        return _shared_fields()
    if section in list_plugins("methods"):
        return dict(setting_fields(load_plugin("methods", section), f"{section}."))
    for _, task in iterate_tasks():
        if section in task.planning.settings.model_fields:
            return dict(setting_fields(task.planning.settings))
    return all_setting_fields()


_SECTION_TYPES = {name: field.annotation for name, field in Plan.model_fields.items()} | built_in_methods()
OBSERVER_KEYS = {
    key
    for name, section in _SECTION_TYPES.items()
    if isinstance(section, type) and issubclass(section, Observer)
    for key, _ in setting_fields(section, f"{name}.")
}
"""The settings that change no weight."""


def read_settings(path: Path) -> Settings:
    """Return the validated settings in a YAML or JSON file."""
    return validate_settings(read_tree(path), f"{path}: ")


def read_tree(path: Path) -> dict[Any, Any]:
    """Return the nested keys and values of a settings file, still unvalidated."""
    tree = _parse_yaml(read_text(path, limit=200_000), str(path)) or {}
    if not isinstance(tree, dict):
        raise InputError(f"{path}: must hold lines of the form `key: value`. `segwright plan` writes an example.")
    require_format(path, tree.pop("format", FORMAT), FORMAT)
    return tree


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse the `KEY=VALUE` texts of `--set`. A value is YAML, and a list may omit its brackets."""
    settings = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not text.strip():
            raise InputError(f"--set {assignment}: has no value. Write KEY=VALUE.")
        text = re.sub(r"(?<![\"'])#[0-9a-fA-F]{3,6}", r'"\g<0>"', text)  # a colour, not a comment
        if "," in text and text.strip()[0] not in "[{":
            text = f"[{text.strip().strip('()')}]"
        settings[key] = _parse_yaml(text, f"--set {assignment}")
    return settings


def enable_methods(methods: Iterable[str]) -> Settings:
    """Return the settings that turn on the methods which `--with` names."""
    names = [name.strip().lower().replace("_", "-") for listed in methods for name in listed.split(",")]
    settings = {}
    for name in names:
        key = f"{name.replace('-', '_')}.enabled"
        if key not in find_fields(key):
            sections = [key.removesuffix(".enabled") for key in all_setting_fields() if key.endswith(".enabled")]
            known = ", ".join([*sections, *list_plugins("methods")]).replace("_", "-")
            raise InputError(f"--with {name}: is not a method. Give one of {known}.")
        settings[key] = True
    return settings


def list_enabled(settings: Settings) -> list[str]:
    """Return the names of the sections that the settings turn on."""
    return [key.removesuffix(".enabled") for key, value in settings.items() if key.endswith(".enabled") and value]


def validate_settings(tree: Mapping[Any, Any], where: str, prefix: str = "", known: Fields | None = None) -> Settings:
    """Return nested or dotted settings as validated values by dotted key. `where` begins each message.

    They must be settings of a plan, or among the `known` fields. `validate_encoder` checks encoder settings.
    """
    settings: Settings = {}
    for name, value in tree.items():
        key = prefix + str(name).strip().lower().replace("-", "_")
        fields = known or find_fields(key)
        members = [field for field in fields if field.startswith(f"{key}.")]
        if key in fields:
            new = {key: _validate_value(key, fields[key], value, where)}
        elif key.startswith("encoder.") and not known:
            new = {key: value}
        elif members and isinstance(value, Mapping | None):
            new = validate_settings(value or {}, where, f"{key}.", known)
        elif members:
            raise InputError(f"{where}'{key}' is a group of settings. Set one of {', '.join(members)}.")
        else:
            if str(tree.get("task")) in list_plugins("tasks"):
                find_planning(tree["task"])  # refuses a broken task, whose settings are unknown
            containing = [field for field in known or all_setting_fields() if key in field]
            near = get_close_matches(key, fields, 1) or containing
            listed = f"Give one of {', '.join(known)}." if known else "The manual's reference/settings.md lists them."
            remedy = f"Did you mean '{near[0]}'?" if near else listed
            raise InputError(f"{where}'{key}' is not a setting. {remedy}")
        repeated = settings.keys() & new.keys()
        if repeated:
            raise InputError(f"{where}'{min(repeated)}' is given twice. Keep one.")
        settings |= new
    return settings


def validate_encoder(settings: Settings) -> Settings:
    """Return the settings with the encoder's validated. Merge all sources first, since any may name the encoder."""
    values = {key: value for key, value in settings.items() if key.startswith("encoder.") and key != "encoder.name"}
    name = settings.get("encoder.name")
    if "encoder.name" in settings and not name:  # it overrides a saved plan's encoder, settings and all
        return {key: value for key, value in settings.items() if key not in values}
    if not name:
        if values:
            raise InputError(f"'{min(values)}' is a setting of an encoder, but none is named. Set encoder.name too.")
        return settings
    fields = {"encoder.name": _shared_fields()["encoder.name"]}
    fields.update(setting_fields(load_plugin("encoders", name), "encoder."))
    return settings | validate_settings(values, "", known=fields)


def expand_axes(settings: Settings, dims: int) -> Settings:
    """Return the settings with a number for each axis, where one number was given for all."""
    settings = dict(settings)
    for key in ("spacing", "target_spacing", "input_scale", "patch", "chunks.grid"):
        value = settings.get(key)
        if value is None:
            continue
        if dims == 2 and len(value) == 3 and value[0] == 1 and "spacing" not in key:
            value = value[1:]
        if len(value) not in (1, dims):
            axes = "z, y, x" if dims == 3 else "y, x"
            raise InputError(f"{key} has {len(value)} numbers, but the images are {dims}D. Give [{axes}].")
        settings[key] = list(value) * (dims // len(value))
    return settings


def build_plan(settings: Settings) -> Plan:
    """Return the plan with these settings, or raise an `InputError` if they contradict each other."""
    tree = nest_settings(settings)
    installed = list_plugins("methods").keys() - {key.partition(".")[0] for key in _shared_fields()}
    others = {name: tree.pop(name) for name in list(tree) if name in installed}
    return build_config(Plan, tree | {"others": others})


def apply_observer_settings(plan: Plan, settings: Settings) -> Plan:
    """Return the plan updated with the observer settings among `settings`, which change no weight."""
    return build_plan(flatten_plan(plan) | {key: settings[key] for key in OBSERVER_KEYS & settings.keys()})


def dump_plan(plan: Plan) -> dict[str, Any]:
    """Return all of a plan's settings, nested as in a settings file."""
    return plan.model_dump(mode="json", exclude={"others"}) | plan.others


def flatten_plan(plan: Plan) -> Settings:
    """Return all of a plan's settings by dotted key."""
    return flatten_settings(dump_plan(plan))


def default_value(key: str) -> Any:
    """Return a setting's default as a plain value, or None if it has none."""
    field = find_fields(key).get(key)
    if field is None or field.is_required():
        return None
    return to_jsonable_python(field.get_default(call_default_factory=True))


def changed_settings(plan: Plan, settings: Settings) -> Settings:
    """Return the settings that differ from the plan. A setting that the plan lacks is compared with its default."""
    values = flatten_plan(plan)
    return {key: value for key, value in settings.items() if value != values.get(key, default_value(key))}


def _validate_value(key: str, field: FieldInfo, value: Any, where: str) -> Any:
    annotation: Any = Annotated[field.annotation, *field.metadata] if field.metadata else field.annotation
    adapter = TypeAdapter(annotation, config=ConfigDict(allow_inf_nan=False))
    if isinstance(value, bool) and field.annotation not in (bool, bool | None):
        raise InputError(f"{where}{key} cannot be {str(value).lower()}: it is not a switch. Give it a value.")
    if isinstance(value, str | int | float) and get_origin(field.annotation) is tuple:
        value = [value]
    elif isinstance(value, str) and value.lower() == "none":
        value = None
    elif isinstance(value, str) and "Literal" in str(field.annotation):
        value = value.lower().replace("_", "-")
        value = "cosine" if value in ("warmup-cosine", "warm-up-cosine") else value
    elif isinstance(value, int | float) and "tuple[" in str(field.annotation):
        value = [value]
    try:
        return adapter.dump_python(adapter.validate_python(value), mode="json")
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{where}{key} cannot be {first['input']!r:.60}: {first['msg']}.") from error


class _UniqueKeyLoader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = set()
        for key, _ in node.value:
            name = str(key.value).lower()
            if name in names:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            names.add(name)
        return super().construct_mapping(node, deep)


def _parse_yaml(text: str, where: str) -> Any:
    try:
        _require_small(text, where)
        return yaml.load(text, _UniqueKeyLoader)
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark and "\n" in text else ""
        raise InputError(f"{where}: is not valid YAML{line} ({error.problem}). Correct it.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{where}: is not valid YAML ({str(error).splitlines()[0]}). Correct it.") from error


def _require_small(text: str, where: str) -> None:
    """Refuse oversized YAML before building it. Aliases count in full, since a few lines can expand to billions."""
    open_parts: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    values = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            open_parts.append((event.anchor, values))
            sizes[event.anchor] = MAX_VALUES  # an alias to an unfinished collection would be recursive
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_parts.pop()
            sizes[anchor] = values - before + 1
        if len(open_parts) > MAX_DEPTH or values > MAX_VALUES:
            raise InputError(
                f"{where}: is past the limit of {MAX_DEPTH} levels of nesting or {MAX_VALUES:,} values. "
                "Check that it holds settings: `segwright plan` writes an example."
            )
