"""Show the choices in a plan with their reasons: as `plan.yaml`, and as the rows of the report's table."""

import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic_core import to_jsonable_python

from segwright.config import Config
from segwright.planning.plan import Plan
from segwright.planning.settings import FORMAT, OBSERVER_KEYS, default_value, flatten_plan
from segwright.storage.atomic import write_text

_WIDTH = 120
_HEADER = f"""\
# A Segwright plan. Edit it and give it to `segwright train --config`: what you delete is planned afresh.
format: {FORMAT}  # The manual's reference/settings.md has the other settings. Axes run (z, y, x) or (y, x).
"""


def write_plan(path: Path, plan: Plan, reasons: Mapping[str, str]) -> None:
    """Write the settings file that reproduces a plan on its data, under any budget."""
    choices = _list_choices(plan, reasons)
    lines = [line for name, value in choices.items() for line in _format_lines(name, value, reasons)]
    write_text(path, _HEADER + "\n".join(lines) + "\n")


def plan_rows(plan: Plan, reasons: Mapping[str, str]) -> list[tuple[str, str, str]]:
    """Return the key, value and reason of each choice that shapes the weights."""
    rows = []
    for name, value in _list_choices(plan, reasons).items():
        if not isinstance(value, dict):
            if value not in (None, []):
                rows.append((name, _format_value(value), reasons.get(name, "")))
        elif value.get("enabled", True) and OBSERVER_KEYS.isdisjoint(f"{name}.{key}" for key in value):
            explained = [key for key in value if reasons.get(f"{name}.{key}")]
            shared = [f"{key} {_format_value(_hide_folders(value[key]))}" for key in value if key not in explained]
            if shared:  # the settings with no reason of their own share the section's row
                rows.append((name, "; ".join(shared), reasons.get(name, "")))
            for key in explained:
                rows.append((f"{name}.{key}", _format_value(_hide_folders(value[key])), reasons[f"{name}.{key}"]))
    return rows


def _hide_folders(value: Any) -> Any:
    """Return a setting, or only the name of an absolute path, which a report must not show."""
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value


def _list_choices(plan: Plan, reasons: Mapping[str, str]) -> dict[str, Any]:
    """Return what was chosen or given, in that order, with all the settings of each enabled section."""
    values = flatten_plan(plan)
    choices = {}
    for name in dict.fromkeys(key.partition(".")[0] for key in ["task", *reasons]):
        if name in values:
            choices[name] = _drop_defaults(getattr(plan, name))
            continue
        is_turned_on = values.get(f"{name}.enabled") and not default_value(f"{name}.enabled")
        for key, value in dict(plan.others.get(name) or getattr(plan, name, {})).items():
            if is_turned_on or f"{name}.{key}" in reasons:
                choices.setdefault(name, {})[key] = _drop_defaults(value)
    return choices


def _drop_defaults(value: Any) -> Any:
    """Return a setting as plain data, with the defaults left out of the records in a list."""
    if isinstance(value, Config):
        return value.model_dump(mode="json", exclude_defaults=True)
    return [_drop_defaults(item) for item in value] if isinstance(value, tuple) else to_jsonable_python(value)


def _format_lines(key: str, value: Any, reasons: Mapping[str, str]) -> list[str]:
    section, _, name = key.rpartition(".")
    indent = "  " if section else ""
    line = f"{indent}{name}: {_format_value(value)}"
    body = []
    if isinstance(value, dict) and not section:
        line = f"{name}:"
        body = [text for member in value for text in _format_lines(f"{key}.{member}", value[member], reasons)]
    elif isinstance(value, list) and len(line) > _WIDTH:
        line = f"{indent}{name}:"
        body = [f"{indent}  - {_format_value(item)}" for item in value]
    reason = "".join(x if x.isprintable() else " " for x in reasons.get(key, ""))  # it may quote class names
    if reason and len(f"{line}  # {reason}") <= _WIDTH:
        return [f"{line}  # {reason}", *body]
    comment = textwrap.wrap(reason, _WIDTH, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}# ")
    return [*comment, line, *body]


def _format_value(value: Any) -> str:
    return yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=10**6).strip()[1:-1]
