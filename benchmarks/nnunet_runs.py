"""nnU-Net trained on one of our NIfTI data sets, in its own environment."""

import json
from pathlib import Path

from measuring import Ran, run
from nnunet_peer import DATASET

from segwright.data.layouts.datasets import find_dataset


def train_nnunet(peers: Path, data: Path, work: Path, *options: object) -> tuple[Ran, dict]:
    dataset, raw = find_dataset(data), work / "raw" / DATASET
    files = {
        name: {"images": [str(path.resolve()) for path in case.images], "label": str(case.label.resolve())}
        for name, case in dataset.cases.items()
    }
    labels = {"background": 0} | {name: values[0] for name, values in dataset.description.classes.items()}
    keys = {"channel_names": dict(enumerate(dataset.description.channel_names or ["0"])), "labels": labels}
    raw.mkdir(parents=True)
    (raw / "dataset.json").write_text(
        json.dumps(keys | {"numTraining": len(files), "file_ending": ".nii.gz", "dataset": files})
    )
    ran = run(peers / "bin" / "python", Path(__file__).with_name("nnunet_peer.py"), work, *options)
    return ran, json.loads(next(line for line in reversed(ran.said.splitlines()) if line.startswith('{"model"')))
