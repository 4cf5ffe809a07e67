"""The setting `channels`: which of an image's channels a network sees."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from segwright.data.images.channel_names import channel_key, find_informative_names, format_channels
from segwright.errors import InputError
from segwright.volumes.formats.header import get_header
from segwright.volumes.volume import Volume

_RGB = ("red", "green", "blue")


def split_channels(channels: Any) -> Any:
    """Return a list of names and numbers as texts. A text may list several, between commas."""
    if not isinstance(channels, list | tuple):
        return channels
    return [name.strip() for each in channels for name in str(each).split(",") if name.strip()]


Channels = Annotated[tuple[str, ...], BeforeValidator(split_channels), Field(max_length=1024)]


def name_colours(image: Volume) -> tuple[str, ...]:
    """Return the names of a colour picture's channels, or () for any other image."""
    return _RGB if getattr(image.header, "in_colour", False) or get_header(image).palette is not None else ()


def find_channels(wanted: Sequence[str], namings: Sequence[Sequence[str]], count: int, name: object) -> tuple[int, ...]:
    """Return the index of each wanted channel among `count`: a name in one of the `namings`, or a number from 0."""
    namings = [names for names in namings if len(names) == count and any(names)]
    keys = [list(map(channel_key, each)) for names in namings for each in (names, find_informative_names(names))]
    indices = []
    for channel in wanted:
        key = channel_key(channel)
        named = [names.index(key) for names in keys if names.count(key) == 1]
        if channel.isdecimal() and int(channel) < count:
            indices.append(int(channel))
        elif named:
            indices.append(named[0])
        else:
            names = f": {format_channels(namings[0])}" if namings else ", without names"
            remedy = f"Give --channels {'their names, or ' * bool(namings)}numbers from 0 to {count - 1}."
            raise InputError(f"{name}: has no channel {channel[:60]}. It has {count} channel(s){names}. {remedy}")
    return tuple(indices)
