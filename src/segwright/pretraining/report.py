"""A pre-training run's `stages.json` and `report.html`."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from segwright.networks.transformer import images_of, patches_of
from segwright.pretraining.plan import flat
from segwright.pretraining.stage import StageGroup
from segwright.pretraining.store import FORMAT
from segwright.reports import curves
from segwright.reports.drawing import data_url, resize_picture, sheet, to_bytes
from segwright.reports.history import read_history
from segwright.reports.page import rendered
from segwright.sampling.batch import Batch
from segwright.storage.atomic import write_text
from segwright.storage.checkpoint import read_checkpoint, read_record
from segwright.storage.paths import without_folders

_SHOWN, _SIDE = 3, 112


def write_results(group: StageGroup, facts: Mapping[str, str]) -> dict[str, Any]:
    """Up to that group, which is finished. Returns what `stages.json` holds."""
    store, record = group.store, group.record
    finals = {own: read_record(store.final(own)) for own in store.finished(record)}
    after = {record.stages[own.stop - 1].name: final["losses"] for own, final in finals.items()}
    write_text(store.losses, json.dumps(results := {"format": FORMAT, "after": after}, indent=1) + "\n")
    names, weights = (
        [stage.name for stage in record.stages[: group.stages.stop]],
        read_checkpoint(store.final(group.stages)).group("model"),
    )
    rises: dict[str, curves.Points] = {
        name: [
            (n, 100 * (losses[name] / max(after.get(name, losses)[name], 1e-9) - 1))
            for n, losses in enumerate(after.values(), 1)
            if name in losses
        ]
        for name in names
    }
    charts = [curves.chart("Rise of each stage's held-out loss in %, by the stages done", rises)]
    for own in finals:
        history, title = (
            read_history(store.folder(own).log),
            "joint" if record.plan.joint else names[own.start],
        )
        for term in dict.fromkeys(term for line in history for term in line["train"]["main"]["terms"]):
            charts.append(
                curves.chart(
                    f"Stage {title}: loss of {term}", {term: curves.series(history, "train", "main", "terms", term)}
                )
            )
    rows = [
        [
            stage.name,
            stage.kind,
            *map(str, (stage.samples, len(stage.held_out), len(final["buffer"]), final["step"])),
            f"{final['seconds']:.0f}",
        ]
        for own, final in finals.items()
        for stage in record.stages[own.start : own.stop]
    ]
    page = rendered(
        "pretraining.html",
        title=f"Segwright pre-training: {store.root.resolve().name}",
        losses=loss_rows(after),
        left=[stage.name for stage in record.stages[group.stages.stop :]],
        stages=[["Stage", "Kind", "Samples", "Held out", "Buffer", "Steps", "Seconds"], *rows],
        charts=list(filter(None, charts)),
        examples={name: _examples(group, stage, weights) for stage, name in enumerate(names)},
        plan=[
            ["Setting", "Value"],
            *([key, without_folders(json.dumps(value))] for key, value in flat(record.plan).items()),
        ],
        facts=facts,
    )
    write_text(store.root / "report.html", page)
    return results


def loss_rows(after: Mapping[str, Mapping[str, float]]) -> list[list[str]]:
    names = list(dict.fromkeys(name for losses in after.values() for name in losses))
    return [
        ["After", *names],
        *([stage, *(f"{losses[n]:.4f}" if n in losses else "" for n in names)] for stage, losses in after.items()),
    ]


@torch.no_grad()
def _examples(group: StageGroup, stage: int, weights: Mapping[str, Tensor]) -> dict[str, Any]:
    kind, batch = group.sources[stage].kind, group.sample_held_out(stage).batch(0, 0, 16 // _SHOWN + 1)
    predicted = group.restore_decoder(stage, weights).predicted(kind, batch)
    if kind == "text":
        return {"texts": _texts(group, batch, predicted)}
    images, token = batch.inputs["values"], group.record.plan.transformer.token(kind)
    true, hidden = patches_of(images, token), batch.targets["hidden"].weight
    if group.record.plan.masking.normalise:
        predicted = predicted * true.std(-1, keepdim=True) + true.mean(-1, keepdim=True)
    columns = [
        images_of(each, token, tuple(images.shape[2:])).cpu().numpy()
        for each in (true, true * (1 - hidden), true.lerp(predicted, hidden))
    ]
    columns = [each if kind == "2d" else each[:, :, each.shape[2] // 2] for each in columns]
    rows = [
        [resize_picture(to_bytes(each, np.array([[row[0].min(), row[0].max()]])), (_SIDE, _SIDE)) for each in row]
        for row in zip(*columns, strict=True)
    ]
    return {"picture": data_url(Image.fromarray(sheet(rows, ["sample", "shown", "restored"])), "jpeg", quality=88)}


def _texts(group: StageGroup, batch: Batch, logits: Tensor) -> list[list[tuple[str, str | None]]]:
    """Each piece, with the guess if it was chosen."""
    assert group.vocabulary
    piece, (chosen, tokens) = group.vocabulary.piece, (batch.inputs[name].cpu() for name in ("chosen", "values"))
    true = tokens.flatten().index_put((chosen,), batch.targets["hidden"].values.cpu()).view_as(tokens).tolist()
    guesses = dict(zip(chosen.tolist(), logits.argmax(1).tolist(), strict=True))
    return [
        [
            (piece(index), piece(guesses[place]) if (place := n * len(row) + k) in guesses else None)
            for k, index in enumerate(row[:length])
        ]
        for n, (row, length) in enumerate(zip(true, batch.inputs["attended"].sum(1).tolist(), strict=True))
    ]
