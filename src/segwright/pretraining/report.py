"""Write a pre-training run's `stages.json` and `report.html`."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from markupsafe import Markup
from torch import Tensor

from segwright.choices import flatten_settings
from segwright.networks.transformer import patchify, unpatchify
from segwright.pretraining.stage import StageGroup
from segwright.pretraining.store import FORMAT
from segwright.reports.curves import Chart, Points, chart, logged_names, series
from segwright.reports.drawing import data_url, resize_picture, sheet, to_rgb
from segwright.reports.history import read_history
from segwright.reports.page import Figure, Page, Row, Section, Table, Text, bold, write_page
from segwright.reports.training_sections import curve_section
from segwright.sampling.batch import Batch
from segwright.storage.checkpoint import read_checkpoint, read_record
from segwright.storage.formats import write_json
from segwright.storage.paths import strip_folders

_EXAMPLES_SHOWN = 3
_SIDE = 112  # pixels per side of an example image
_LOSSES_CAPTION = (
    "Each column is one stage's loss on held-out samples, with fixed masks and that stage's own decoder. A loss that "
    "rises down its column is being forgotten. These losses do not show whether fine-tuning will gain: compare it with "
    "a run from scratch."
)
_EXAMPLES_CAPTION = (
    "A hidden word piece is bold where it was guessed, and otherwise follows the guess. Unless the targets are raw, a "
    "restored patch takes its brightness and contrast from the true one."
)
_Losses = Mapping[str, Mapping[str, float]]


def write_results(group: StageGroup, facts: Mapping[str, str]) -> dict[str, Any]:
    """Write the results of the stages up to the finished `group`, and return the contents of `stages.json`."""
    store = group.store
    stages = group.record.stages
    finals = {done: read_record(store.final(done)) for done in store.finished(group.record)}
    after = {stages[done.stop - 1].name: final["losses"] for done, final in finals.items()}
    results = {"format": FORMAT, "after": after}
    write_json(store.losses, results)

    names = [stage.name for stage in stages[: group.stages.stop]]
    charts = [_forgetting_chart(names, after)]
    rows = []
    for done, final in finals.items():
        history = read_history(store.folder(done).log)
        title = "joint" if group.record.plan.joint else names[done.start]
        for term in logged_names(history, "train", "main", "terms"):
            losses = series(history, "train", "main", "terms", term)
            charts.append(chart(f"Stage {title}: loss of {term}", {term: losses}))
        for stage in stages[done.start : done.stop]:
            counts = (stage.samples, len(stage.held_out), len(final["buffer"]), final["step"], round(final["seconds"]))
            rows.append([stage.name, stage.kind, *map(str, counts)])
    header, *after_stages = loss_rows(after)
    stage_header = ["Stage", "Kind", "Samples", "Held out", "Buffer", "Steps", "Seconds"]
    tables = [Table("losses", header, after_stages), Table("stages", stage_header, rows)]
    weights = read_checkpoint(store.final(group.stages)).group("model")
    examples = [_show_examples(group, stage, weights) for stage in range(len(names))]
    plan = flatten_settings(group.record.plan.model_dump(mode="json"))
    settings = [[key, strip_folders(json.dumps(value))] for key, value in plan.items()]
    remaining = ", ".join(stage.name for stage in stages[group.stages.stop :])
    page = Page(
        title=f"Segwright pre-training: {store.root.resolve().name}",
        summary=[Text(bold("What each stage learnt, and what it kept"), "headline")],
        warnings=[f"These stages are still to come: {remaining}. The same command resumes."] if remaining else [],
        sections=[
            Section([Row(tables), Text(_LOSSES_CAPTION, "faint")]),
            Section([Row(examples), Text(_EXAMPLES_CAPTION, "faint")], "What the last encoder restores", "pictures"),
            curve_section(charts),
            Section([Table("settings", ["Setting", "Value"], settings)], "The plan", "plan"),
        ],
        facts=facts,
    )
    write_page(store.root / "report.html", page)
    return results


def loss_rows(after: _Losses) -> list[list[str]]:
    """Return a header, and a row for each finished stage with every stage's held-out loss at that point."""
    names = list(dict.fromkeys(name for losses in after.values() for name in losses))
    rows = [[stage, *(f"{losses[n]:.4f}" if n in losses else "" for n in names)] for stage, losses in after.items()]
    return [["After", *names], *rows]


def _forgetting_chart(names: Sequence[str], after: _Losses) -> Chart | None:
    rises: dict[str, Points] = {name: [] for name in names}
    for done, losses in enumerate(after.values(), 1):
        for name in rises.keys() & losses.keys():
            rises[name].append((done, 100 * (losses[name] / max(after.get(name, losses)[name], 1e-9) - 1)))
    return chart("Rise of each stage's held-out loss in %, by the stages done", rises)


@torch.no_grad()
def _show_examples(group: StageGroup, stage: int, weights: Mapping[str, Tensor]) -> Figure:
    name = group.record.stages[stage].name
    kind = group.sources[stage].kind
    batch = group.sample_held_out(stage).batch(0, 0, 16 // _EXAMPLES_SHOWN + 1)
    predicted = group.restore_decoder(stage, weights).reconstruct(kind, batch)
    if kind == "text":
        return Figure(name, texts=_show_guesses(group, batch, predicted))
    images = batch.inputs["values"]
    token = group.record.plan.transformer.token(kind)
    true = patchify(images, token)
    hidden = batch.targets["hidden"].weight
    if group.record.plan.masking.normalise:
        predicted = predicted * true.std(-1, keepdim=True) + true.mean(-1, keepdim=True)
    columns = [
        unpatchify(each, token, tuple(images.shape[2:])).cpu().numpy()
        for each in (true, true * (1 - hidden), true.lerp(predicted, hidden))
    ]
    columns = [each if kind == "2d" else each[:, :, each.shape[2] // 2] for each in columns]
    rows = [
        [resize_picture(to_rgb(each, np.array([[row[0].min(), row[0].max()]])), (_SIDE, _SIDE)) for each in row]
        for row in zip(*columns, strict=True)
    ]
    return Figure(name, data_url(sheet(rows, ["sample", "shown", "restored"])))


def _show_guesses(group: StageGroup, batch: Batch, logits: Tensor) -> list[Text]:
    assert group.vocabulary
    tokens = batch.inputs["values"].cpu()
    pieces = list(map(group.vocabulary.piece, tokens.flatten().tolist()))
    guesses = zip(batch.targets["hidden"].values.tolist(), logits.argmax(1).tolist(), strict=True)
    for position, ids in zip(batch.inputs["chosen"].tolist(), guesses, strict=True):
        true, guess = map(group.vocabulary.piece, ids)
        pieces[position] = bold(true) if guess == true else Markup("<s>{}</s> <u>{}</u>").format(guess, true)
    starts = range(0, len(pieces), tokens.shape[1])
    lengths = batch.inputs["attended"].sum(1).tolist()
    return [Text(Markup(" ").join(pieces[n : n + length]), "faint") for n, length in zip(starts, lengths, strict=True)]
