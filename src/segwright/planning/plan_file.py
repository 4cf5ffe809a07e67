"""`plan.yaml`: the plan as a settings file, with the reason for each choice as a comment."""

import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from segwright.planning.plan import Plan
from segwright.planning.settings import FORMAT, as_tree
from segwright.storage.atomic import write_text

_HEADER = f"""\
# A Segwright plan. Edit it and give it to `segwright train --config`; what you delete is planned afresh.
# Lists with a number for each axis run (z, y, x) or (y, x).
format: {FORMAT}
"""


def write_plan(path: Path, plan: Plan, reasons: Mapping[str, str]) -> None:
    def lines(key: str, value: Any) -> list[str]:
        section, _, name = key.rpartition(".")
        indent = "  " if section else ""
        reason = "".join(x if x.isprintable() else " " for x in reasons.get(key, ""))  # it may quote class names
        comment = textwrap.wrap(reason, 118, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}# ")
        if isinstance(value, dict):
            return [*comment, f"{name}:", *(line for sub in value for line in lines(f"{key}.{sub}", value[sub]))]
        flow = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=10**6).strip()[1:-1]
        return [*comment, f"{indent}{name}: {flow}"]

    blocks = ("\n".join(lines(key, value)) for key, value in as_tree(plan).items())
    write_text(path, _HEADER + "".join(f"\n{block}\n" for block in blocks))
