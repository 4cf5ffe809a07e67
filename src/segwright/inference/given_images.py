"""The images that Python code gives to a model: paths, volumes, and SimpleITK's or nibabel's images."""

import os
from pathlib import Path

from segwright.data.channel_files import in_named_order, named_order, warn_of_other_modalities
from segwright.data.images import as_channels, cleaned, read_image
from segwright.inference.preprocessor import PlanPreprocessor, Preprocessor
from segwright.volumes.foreign import bare_array_error, from_foreign
from segwright.volumes.volume import Volume


def open_given(image: object, recipe: Preprocessor) -> tuple[Volume, object]:
    """Return the image with its channels in the network's order, and what to call it in a message."""
    parts = list(image) if isinstance(image, list | tuple) and image else [image]
    namings = namings_of(recipe)
    files = [Path(part) for part in parts if isinstance(part, str | os.PathLike)]
    if len(files) == len(parts):
        paths = in_named_order(files, *namings)
        warn_of_other_modalities([paths], namings[0] if namings else ())
        volume = read_image(paths, trust_grid=recipe.trust_grid, channels=recipe.channels, reading=recipe.reading)
        return volume, paths[0]
    volumes = [_volume_of(part) for part in parts]
    if len(volumes) == 1:
        return cleaned(volumes[0], "The volume", recipe.channels, recipe.reading), "The volume"
    files = [Path(part.get_filename() or "image") if hasattr(part, "get_filename") else Path("image") for part in parts]
    volumes = [volumes[index] for index in named_order(files, *namings)]
    return as_channels(volumes, recipe.channels, recipe.reading, trust_grid=recipe.trust_grid), "The volume"


def namings_of(recipe: Preprocessor) -> list[tuple[str, ...]]:
    """Return the lists of names that a model knows its channels by: its training files', and their own."""
    if not isinstance(recipe, PlanPreprocessor):
        return []
    of_files = recipe.reading.file_names
    if recipe.channels == 1:
        namings = [of_files, recipe.data.channels]
    else:  # a lone file's name is not that of a channel
        namings = [recipe.data.channels, of_files if len(of_files) > 1 else ()]
    return [names for names in namings if not all(map(str.isdecimal, names))]


def _volume_of(image: object) -> Volume:
    volume = from_foreign(image) or image
    if not isinstance(volume, Volume):
        raise bare_array_error(image)
    return volume
