"""A first run on real data: grey and white matter in the MNI152 brain template, which ships with nilearn."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np

from segwright.api.evaluate import evaluate
from segwright.api.load import load
from segwright.api.train import run_job
from segwright.data.labels.values import read_mask
from segwright.errors import require_extra
from segwright.metrics.scores import Scores
from segwright.predictions.command import predict_files
from segwright.predictions.request import Request
from segwright.reports.drawing import Legend, save_picture
from segwright.reports.overlays import draw_overlays
from segwright.runs.job import Job
from segwright.storage.atomic import write_text
from segwright.volumes.box import Box, bounding_box
from segwright.volumes.reading import read

_DESCRIPTION = '{"channel_names": {"0": "T1"}, "labels": {"background": 0, "grey matter": 1, "white matter": 2}}\n'
_SLABS = 8


def run_demo(job: Job, run: Path) -> Scores:
    """Write the data to `job.data` and train. Return the scores of an unseen slab, which `RUN/demo.png` shows."""
    unseen = _write_slabs(job.data[0])
    run_job(job, run, quiet=False)
    model = load(run, device=str(job.device))
    (mask,) = predict_files(Request(models=[model], inputs=[unseen], out=run / "predictions", overwrite=True))
    truth = job.data[0] / "labelsTs" / unseen.name
    masks = {"truth": read_mask(truth), "prediction": read_mask(mask)}
    save_picture(run / "demo.png", draw_overlays(read(unseen), masks, Legend(model.labels.structures)))
    return evaluate(mask, truth)


def _write_slabs(folder: Path) -> Path:
    """Write the data set, and return the test slab's path. Slabs are axial: sagittal ones would mirror each other."""
    require_extra("demo", "The demo", "nilearn")
    package = find_spec("nilearn")  # found, not imported: that would take seconds
    assert package
    source = Path(str(package.origin)).parent / "datasets" / "data"
    image, *maps = (read(source / f"mni_icbm152_{n}_tal_nlin_sym_09a_converted.nii.gz") for n in ("t1", "gm", "wm"))
    grey, white = (tissue.array[0] / np.float32(tissue.array.max()) for tissue in maps)
    label = image.holding(np.argmax([1 - grey - white, grey, white], axis=0).astype(np.uint8)[None])
    brain = bounding_box(label.array[0] > 0) or Box.of(label.shape)
    cuts = np.linspace(brain.start[2], brain.stop[2], _SLABS + 1).astype(int).tolist()
    for index in range(_SLABS):
        part = "Ts" if index == _SLABS // 2 else "Tr"
        for name, volume in (("images", image), ("labels", label)):
            path = folder / f"{name}{part}" / f"slab_{index}.nii.gz"
            if not path.exists():
                volume.cropped(brain.along(2, cuts[index], cuts[index + 1])).save(path)
    if not (folder / "dataset.json").exists():
        write_text(folder / "dataset.json", _DESCRIPTION)
    return folder / "imagesTs" / f"slab_{_SLABS // 2}.nii.gz"
