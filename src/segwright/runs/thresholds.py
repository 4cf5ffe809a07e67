"""Between training and scoring a model of objects: its decoder is tuned on validation cases, and saved with it."""

import math
import time
from dataclasses import replace

import numpy as np

from segwright.errors import InputError
from segwright.inference.decoders import Decoding
from segwright.inference.instances import InstanceModel
from segwright.inference.model import Allowance, Model
from segwright.inference.options import Options
from segwright.inference.saved import checkpoint_path
from segwright.inference.tuning import tuned
from segwright.planning.decoder import Decoder
from segwright.runs.final_scores import TUNED_VOXELS, Scoring, read_for_scoring
from segwright.runs.run import Run
from segwright.runs.validation_facts import scoring_order
from segwright.storage.checkpoint import Checkpoint, read_checkpoint
from segwright.volumes.blocks import chunk_box, counts_for
from segwright.volumes.box import Array, Box


def with_tuned_decoder(run: Run, model: Model, scoring: Scoring) -> tuple[Model, dict[str, Array]]:
    """Also returns the objects of the cases that it has predicted. A model of classes passes through."""
    if not isinstance(model, InstanceModel):
        return model, {}
    scoring = scoring.from_now()
    began, voxels, cases, frames = time.monotonic(), 0, list[tuple[Decoding, Array]](), {}
    half = (began + scoring.deadline) / 2
    for case in scoring_order(run):
        if cases and (voxels >= TUNED_VOXELS or time.monotonic() > half):
            break
        try:
            image, truth = read_for_scoring(run, case)
            values, frame = model.prepare(image, case.images[0])
        except InputError:  # it is reported when the case is scored
            continue
        maps = model.predicted(values, frame, Options(), Allowance())
        cases.append((maps, frame.orientation.apply(truth).read(frame.crop)[0]))
        frames[case.name], voxels = frame, voxels + math.prod(image.shape)
    if not cases:
        return model, {}
    now, left = time.monotonic(), len(run.split.validation) / len(cases) - 1
    for_others = (now - began) * left
    until = max(scoring.deadline - for_others - scoring.decoding, now + scoring.tuning)
    decoder = tuned(run.plan.decoder, [_in_part(*case) for case in cases], until)
    _save(run, decoder)
    found = {
        name: frame.uncropped(maps.objects(decoder)[None])[0]
        for (name, frame), (maps, _) in zip(frames.items(), cases, strict=True)
    }
    return InstanceModel(replace(model.recipe, decoder=decoder), model.ensemble), found


def _in_part(maps: Decoding, truth: Array) -> tuple[Decoding, Array]:
    """Of a large case, the box with the most foreground."""
    if truth.size <= TUNED_VOXELS:
        return maps, truth
    counts = counts_for(truth.shape, TUNED_VOXELS)
    boxes = (chunk_box(Box.of(truth.shape), counts, number) for number in range(math.prod(counts)))
    box = max(boxes, key=lambda box: np.count_nonzero(truth[box.slices] > 0))
    return Decoding(maps.values[:, *box.slices].copy(), maps.maps, maps.scale, maps.spacing), truth[box.slices]


def _save(run: Run, decoder: Decoder) -> None:
    final = read_checkpoint(path := checkpoint_path(run.folder.root, "final"))
    Checkpoint({**final.record, "decoder": decoder.model_dump(mode="json")}, final.tensors).write(path)
