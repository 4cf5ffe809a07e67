"""Write reference/commands.md from the commands and the settings themselves: python docs/make_reference.py"""

import json
from pathlib import Path

import typer
from pydantic import TypeAdapter

from segwright.cli.main import app
from segwright.inference.options import list_prediction_settings
from segwright.planning.settings import all_setting_fields
from segwright.plugins import list_plugins
from segwright.pretraining.plan import FIELDS as PRETRAINING_FIELDS

PAGE = Path(__file__).parent / "reference" / "commands.md"
LIMITS = {"ge": "from", "gt": "above", "le": "to", "lt": "below"}
WORDS = {"null": "none", "boolean": "true or false", "string": "text", "object": "mapping"}


def accepted(schema: dict) -> str:
    if "anyOf" in schema:
        return " or ".join(map(accepted, schema["anyOf"]))
    if "enum" in schema:
        return ", ".join(f"`{value}`" for value in schema["enum"])
    if schema.get("type") == "array":
        return f"list ({accepted(schema['items'])})" if "items" in schema else "list"
    return WORDS.get(kind := schema.get("type", "object"), kind)


def settings(fields: dict, *, is_planned: bool) -> list[str]:
    lines = [f"| Key | Values | Default{', unless planned' * is_planned} |", "|---|---|---|"]
    for key, field in fields.items():
        adapter = TypeAdapter(field.annotation)
        limits = [f"{word} {getattr(m, n):g}" for m in field.metadata for n, word in LIMITS.items() if hasattr(m, n)]
        default = field.get_default(call_default_factory=True)
        text = "" if field.is_required() else json.dumps(adapter.dump_python(default, mode="json"))
        shown = f"`{text}`" if 0 < len(text) < 40 else ""
        schema = {"enum": list(list_plugins("tasks"))} if key == "task" else adapter.json_schema()
        lines.append(f"| `{key}` | {' '.join([accepted(schema), *limits])} | {shown} |")
    return lines


def reference() -> str:
    lines = ["# Commands and settings", "", "`docs/make_reference.py` generates this page from the code."]
    for verb, command in typer.main.get_command(app).commands.items():
        lines += ["", f"## segwright {verb}", "", command.help, "", "| Argument | Meaning |", "|---|---|"]
        for each in command.params:
            is_flag = each.opts[0].startswith("-")
            name = " ".join([*each.opts, *each.secondary_opts, each.metavar or ""]) if is_flag else each.name.upper()
            name = name.strip().replace("|", r"\|")
            lines.append(f"| `{name}` | {' '.join(each.help.split())} |")
    lines += ["", "## Settings of train and plan", ""]
    pages = "[Settings](settings.md), [methods](methods.md) and [search and growth](../how-to/designing.md)"
    lines += [f"{pages} explain them.", ""]
    lines += settings(all_setting_fields(), is_planned=True)
    lines += ["", "## Settings of pretrain", "", "[Pre-training](../how-to/pretraining.md#settings) explains them.", ""]
    lines += settings(PRETRAINING_FIELDS, is_planned=True)
    lines += ["", "## Settings of predict", "", "[Prediction](prediction.md#settings) explains them.", ""]
    return "\n".join([*lines, *settings(list_prediction_settings(), is_planned=False), ""])


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
