"""One picture of a case's count, boxes or class, beside the truth if there is one. A volume shows one slice."""

import numpy as np
from PIL import Image, ImageDraw

from segwright.data.description import name_key
from segwright.data.findings import Prediction
from segwright.data.marks import Marks
from segwright.metrics.finding_scores import SHOWN_SCORE
from segwright.preprocessing.inverse import InverseTransform
from segwright.reports.drawing import font, sheet
from segwright.reports.palette import COLOURS, Legend, rgb
from segwright.reports.planes import planes
from segwright.volumes.box import Array, Box
from segwright.volumes.orientation import canonical, extent_dims
from segwright.volumes.resampling import Resize
from segwright.volumes.volume import Volume

_SIDE, _SIDE_FOR_A_CLASS = 520, 256
_GLOW, _DOT = (40, 255, 90), 3.5
_NEAR_SLICES = 2  # within which a point is drawn
_ROOM_FOR_A_SCORE = 24


def finding_picture(
    task: str, image: Volume, truth: Prediction | None, predicted: Prediction, density: Array | None, legend: Legend
) -> Array:
    """The truth's `boxes` hold its points too, if they are known. `density` lies on the image's grid."""
    everywhere = image.holding(np.ones((1, *image.shape), np.uint8))
    plane = planes(image, [everywhere], _SIDE_FOR_A_CLASS if task == "classify" else _SIDE)[0]
    shown = predicted.boxes.only(np.array(predicted.boxes.scores) >= SHOWN_SCORE)
    true, ours = (_placed(marks, image, plane.size) for marks in (truth.boxes if truth else Prediction().boxes, shown))
    glow = None if density is None else planes(image.holding(density), [everywhere], _SIDE)[0].image
    slices = np.arange(len(plane.labelled))[:, None] + 0.5
    amounts = sum(np.count_nonzero(_cut_by(ends, slices), 1) for ends in (true, ours))
    amounts = amounts if glow is None or np.any(amounts) else glow[0].sum((1, 2))
    index = int(np.argmax(amounts)) if np.any(amounts) else len(slices) // 2
    picture = _sized(plane.picture(index), plane.size)
    if task == "classify":
        title = predicted.name + (f" {max(predicted.probabilities.values()):.2f}" if predicted.probabilities else "")
        return sheet([[picture]], [title])
    colours = {name_key(name): colour for name, colour in legend.colours.items()}
    left = _drawn(picture, truth.boxes, true, index, colours, scores=False) if truth else picture
    if task == "detect":
        right = _drawn(picture, shown, ours, index, colours, scores=True)
        return sheet(
            [[left, right]], ["true boxes" if truth else "image", f"predicted, from {SHOWN_SCORE}"], legend.colours
        )
    right = picture
    if glow is not None:
        share = _sized(glow[0, index].clip(0) / max(np.percentile(glow, 99.9), glow.max() / 4, 1e-9), plane.size).clip(
            0, 1
        )[..., None]
        right = (picture * 0.75 * (1 - share) + share * _GLOW).astype(np.uint8)
    return sheet([[left, right]], [f"true: {truth.count:g}" if truth else "image", f"predicted: {predicted.count:.1f}"])


def _sized(values: Array, size: tuple[int, ...]) -> Array:
    return np.asarray(Image.fromarray(np.ascontiguousarray(values)).resize(list(size[::-1]), Image.Resampling.BILINEAR))


def _placed(marks: Marks, image: Volume, size: tuple[int, ...]) -> Array:
    """Corners as (slice, row, column) of the picture."""
    if not marks.ends.size:
        return np.zeros((0, 2, 3))
    orientation = canonical(image, extent_dims(image))
    shape = orientation.shape
    ends = InverseTransform(orientation, Box.of(shape), Resize(shape, (*shape[:-2], *size))).to_network(
        marks.on(image, check=False).ends
    )
    if image.placed:
        ends[..., -2:] = size - ends[:, ::-1, -2:]
    return ends if len(shape) == 3 else np.concatenate([np.zeros_like(ends[..., :1]) + np.array([[0], [1]]), ends], 2)


def _cut_by(ends: Array, height: Array | float) -> Array:
    reach = _NEAR_SLICES * (ends[:, 0, 0] == ends[:, 1, 0])
    return (ends[:, 0, 0] - reach <= height) & (height <= ends[:, 1, 0] + reach)


def _drawn(picture: Array, marks: Marks, ends: Array, index: int, colours: dict[str, str], *, scores: bool) -> Array:
    pen = ImageDraw.Draw(canvas := Image.fromarray(picture))
    for n in np.flatnonzero(_cut_by(ends, index + 0.5)):
        (_, top, left), (_, bottom, right) = ends[n].tolist()
        if top == bottom:
            pen.ellipse((left - _DOT, top - _DOT, left + _DOT, top + _DOT), _GLOW, "black")
            continue
        colour = rgb(colours.get(name_key(marks.names[n]), COLOURS[-1]))
        pen.rectangle((left, top, right, bottom), outline=colour, width=2)
        if scores and right - left > _ROOM_FOR_A_SCORE:
            pen.text(
                (left + 3, top + 1), f"{marks.scores[n]:.2f}", "white", font(), stroke_width=1, stroke_fill="black"
            )
    return np.asarray(canvas)
