"""`segwright suggest`."""

from pathlib import Path

from typer import Argument, Context, Option

from segwright.cli import options


def suggest(
    context: Context,
    model: Path = Argument(help="A run's folder, or a model file."),
    images: list[Path] = Argument(help="Unlabelled images, folders of them, or a CSV of cases."),
    out: Path = Option(Path("drafts"), "-o", "--output", metavar="OUT", help="The folder for the draft masks."),
    n: int = Option(10, "-n", metavar="N", help="How many images to name."),
    channels: str | None = options.CHANNELS,
    overwrite: bool = Option(False, "--overwrite", help="Replace another model's drafts, but no corrected one."),
    device: str = options.DEVICE,
) -> None:
    """Name the images, and the slices or regions, whose labels would teach most, and write drafts to correct."""
    from segwright.api import suggest as suggesting
    from segwright.reports.tables import format_table

    chosen = options.call_with_options(suggesting.suggest, context)
    rows = [[row["case"], suggesting.describe_place(row["where"]), f"{row['doubt']:.3f}"] for row in chosen]
    print(format_table([["Case", "Most doubtful part, counted from 0", "Doubt"], *rows], text_columns=2))
    print(f"Drafts: {out}")
