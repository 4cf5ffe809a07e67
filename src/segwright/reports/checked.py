"""What `check` found, as plain text."""

from typing import Any

from segwright.errors import format_list, format_shape
from segwright.reports.tables import aligned


def described(checked: dict[str, Any]) -> str:
    """All that `check` found but the faults."""
    parts = [_data_summary(checked["summary"])] if checked["summary"] else []
    for key, title in (("notes", "Notes"), ("warnings", "Likely mistakes")):
        if checked[key]:
            parts.append("\n- ".join([f"{title}:", *checked[key]]))
    return "\n\n".join(parts)


def _channels(channels: list[dict[str, Any]]) -> str:
    """Their number, and each one's range after its name, if it has one."""
    each = []
    for channel in channels:
        name = "" if channel["name"].isdecimal() else f"{channel['name']}: "
        each.append(f"{name}about {channel['range'][0]:.4g} to {channel['range'][1]:.4g}")
    return f"{len(channels)} ({format_list(each, 8)})"


def _data_summary(summary: dict[str, Any]) -> str:
    def spread(key: str) -> str:
        least, median, most = (format_shape(values) for values in summary[key].values())
        return median if least == most else f"median {median}, from {least} to {most}"

    axes = ", ".join("zyx"[-summary["dims"] :])
    spacing = (
        f"{spread('spacing')} mm"
        if summary["unit"] == "mm"
        else "not stated, so sizes are in voxels. --set spacing=... gives it"
    )
    channels = _channels(summary["channels"])
    rows = [
        [name, " + ".join(row["values"]), f"{row['cases']} of {summary['cases']}", f"{100 * row['share']:.3g}%"]
        for name, row in summary["classes"].items()
    ]
    table = aligned([["Class", "Value", "Cases", "Share"], *rows], 2)
    if summary["task"] == "classify":
        table = aligned([["Class", "Cases"], *([row[0], row[2]] for row in rows)], 1)
    elif marks := summary.get("marks"):
        each = [[name, row[2], str(marks["classes"][name])] for name, row in zip(summary["classes"], rows, strict=True)]
        table = aligned([["Class", "Cases", "Boxes" if summary["task"] == "detect" else "Points"], *each], 1)
        table += "\nA case has {} to {}, and {} in the median.".format(*(marks["a_case"][n] for n in (0, 2, 1)))
    elif objects := summary.get("objects"):
        least, median, most = objects["voxels"]
        table = (
            f"Objects: {objects['count']}, of {least} to {most} voxels, and {median} in the median. "
            "If the values are classes, give --task semantic."
        )
    groups = summary["groups"]
    patients = f"in {groups} groups that are held out whole" if groups else "no two of which show the same patient"
    return (
        f"Task: {summary['task']}\nCases: {summary['cases']}, {summary['dims']}D, {patients}\nChannels: {channels}\n"
        f"Shape ({axes}): {spread('shape')}\n"
        f"Spacing ({axes}): {spacing}\n\n{table}"
    )
