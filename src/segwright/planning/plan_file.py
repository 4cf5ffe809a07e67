"""Shows the choices in a plan with their reasons: as `plan.yaml`, and as the rows of the report's table."""

import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic_core import to_jsonable_python

from segwright.config import Config
from segwright.planning.plan import Plan
from segwright.planning.settings import FORMAT, OBSERVING, default_value, flatten_plan
from segwright.storage.atomic import write_text

_WIDTH = 120
_HEADER = f"""\
# A Segwright plan. Edit it and give it to `segwright train --config`: what you delete is planned afresh.
format: {FORMAT}  # The manual's reference/settings.md has the other settings. Axes run (z, y, x) or (y, x).
"""


@dataclass(frozen=True)
class _Entry:
    name: str
    value: Any
    reason: str
    members: tuple["_Entry", ...] = ()
    """The settings of a section."""


def write_plan(path: Path, plan: Plan, reasons: Mapping[str, str]) -> None:
    """Write the settings file that reproduces a plan on its data, under any budget."""
    lines = [line for entry in _list_choices(plan, reasons) for line in _format_entry(entry)]
    write_text(path, _HEADER + "\n".join(lines) + "\n")


def plan_rows(plan: Plan, reasons: Mapping[str, str]) -> list[tuple[str, str, str]]:
    """Return the key, value and reason of each choice that shapes the weights.

    A section's settings that have no reason of their own share its row.
    """
    rows = []
    for entry in _list_choices(plan, reasons):
        if not entry.members:
            if entry.value not in (None, []):
                rows.append((entry.name, _format_value(entry.value), entry.reason))
        elif entry.value.get("enabled", True) and f"{entry.name}.{entry.members[0].name}" not in OBSERVING:
            shared = [f"{member.name} {_format_value(member.value)}" for member in entry.members if not member.reason]
            if shared:
                rows.append((entry.name, "; ".join(shared), entry.reason))
            rows += [(f"{entry.name}.{m.name}", _format_value(m.value), m.reason) for m in entry.members if m.reason]
    return rows


def _list_choices(plan: Plan, reasons: Mapping[str, str]) -> Iterator[_Entry]:
    """Yield what was chosen or given, in that order, with all the settings of each part that was turned on."""
    values = flatten_plan(plan)
    for name in dict.fromkeys(key.partition(".")[0] for key in ["task", *reasons]):
        if name in values:
            yield _Entry(name, _drop_defaults(getattr(plan, name)), reasons.get(name, ""))
            continue
        is_turned_on = values.get(f"{name}.enabled") and not default_value(f"{name}.enabled")
        section = dict(plan.others.get(name) or getattr(plan, name, {}))
        members = tuple(
            _Entry(key, _drop_defaults(value), reasons.get(f"{name}.{key}", ""))
            for key, value in section.items()
            if is_turned_on or f"{name}.{key}" in reasons
        )
        if members:
            yield _Entry(name, {member.name: member.value for member in members}, reasons.get(name, ""), members)


def _drop_defaults(value: Any) -> Any:
    """Return a setting as plain data, with the defaults left out of the records in a list."""
    if isinstance(value, Config):
        return value.model_dump(mode="json", exclude_defaults=True)
    return [_drop_defaults(item) for item in value] if isinstance(value, tuple) else to_jsonable_python(value)


def _format_entry(entry: _Entry, indent: str = "") -> list[str]:
    line = f"{indent}{entry.name}: {_format_value(entry.value)}"
    body = []
    if entry.members:
        line = f"{entry.name}:"
        body = [text for member in entry.members for text in _format_entry(member, "  ")]
    elif len(line) > _WIDTH and isinstance(entry.value, list):
        line = f"{indent}{entry.name}:"
        body = [f"{indent}  - {_format_value(item)}" for item in entry.value]
    reason = "".join(letter if letter.isprintable() else " " for letter in entry.reason)  # it may quote class names
    if reason and len(f"{line}  # {reason}") <= _WIDTH:
        return [f"{line}  # {reason}", *body]
    comment = textwrap.wrap(reason, _WIDTH, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}# ")
    return [*comment, line, *body]


def _format_value(value: Any) -> str:
    return yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=10**6).strip()[1:-1]
