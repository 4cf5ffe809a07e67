"""Format the result of `check` as plain text."""

from typing import Any

from segwright.data.task_labels import find_labels
from segwright.errors import format_list, format_shape


def format_check(checked: dict[str, Any]) -> str:
    """Return the summary, the notes and the warnings of `check` as text. Errors are left out."""
    parts = [_format_summary(checked["summary"])] if checked["summary"] else []
    for key, title in (("notes", "Notes"), ("warnings", "Likely mistakes")):
        if checked[key]:
            parts.append("\n- ".join([f"{title}:", *checked[key]]))
    return "\n\n".join(parts)


def _format_summary(summary: dict[str, Any]) -> str:
    axes = ", ".join("zyx"[-summary["dims"] :])
    spacing = "not stated, so sizes are in voxels. --set spacing=... gives it"
    if summary["unit"] == "mm":
        spacing = f"{_format_range(summary['spacing'])} mm"
    groups = summary["groups"]
    patients = f"in {groups} groups that are held out whole" if groups else "no two of which show the same patient"
    lines = [
        f"Task: {summary['task']}",
        f"Cases: {summary['cases']}, {summary['dims']}D, {patients}",
        *[f"Images without a label: {summary['unlabelled']}"] * bool(summary["unlabelled"]),
        f"Channels: {len(summary['channels'])} ({format_list(map(_format_channel, summary['channels']), 8)})",
        f"Shape ({axes}): {_format_range(summary['shape'])}",
        f"Spacing ({axes}): {spacing}",
        "",
        find_labels(summary["task"]).format_summary(summary),
    ]
    return "\n".join(lines).rstrip("\n")


def _format_range(spread: dict[str, list[float]]) -> str:
    smallest, median, largest = map(format_shape, spread.values())
    return median if smallest == largest else f"median {median}, from {smallest} to {largest}"


def _format_channel(channel: dict[str, Any]) -> str:
    name = "" if channel["name"].isdecimal() else f"{channel['name']}: "
    return f"{name}about {channel['range'][0]:.4g} to {channel['range'][1]:.4g}"
