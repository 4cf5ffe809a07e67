"""Take a stack or a time series apart into the frames that a model can take: planes, or volumes."""

from dataclasses import replace

from segwright.volumes.base import AnyVolume, BaseVolume
from segwright.volumes.box import Box
from segwright.volumes.formats.header import ImageHeader, get_header
from segwright.volumes.orientation import count_dims


def list_frames(image: BaseVolume, dims: int) -> list[Box]:
    """Return the box of each frame of `dims` axes in a microscopy file, or nothing if the image is a single one."""
    if count_dims(image) == 2 or image.placed or image.order != "zyx":
        return []
    count = image.shape[0] if dims == 2 else get_header(image).frames
    depth = image.shape[0] // count
    return [Box.of(image.shape).along(0, n * depth, (n + 1) * depth) for n in range(count if count > 1 else 0)]


def as_frame(part: AnyVolume, dims: int) -> AnyVolume:
    """Return the crop of one frame as an image of its own, with the voxel size along its axes."""
    header = get_header(part)
    sizes = part.spacing[-dims:] if part.unit == "mm" else [scale.mm for scale in header.scales[-dims:]]
    frame = part.from_spacing(part.array[:, 0] if dims == 2 else part.array, sizes if sizes and all(sizes) else None)
    return replace(frame, header=ImageHeader(channel_names=header.channel_names, scales=header.scales[-dims:]))


def count_time_points(image: BaseVolume) -> int:
    """Return the number of time points, or of other frames that are not the slices of a volume."""
    header = get_header(image)
    return image.shape[0] if header.plane_kind and header.frames == 1 else header.frames
