"""Fine-tuning a pre-trained encoder to classify texts."""

import hashlib
import json
import logging
import math
import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from torch import nn

from segwright.data.case import Case
from segwright.data.findings import Prediction
from segwright.data.labels import Structure
from segwright.data.vocabulary import Vocabulary
from segwright.engine.budget import by_clock, by_steps
from segwright.engine.hardware import fastest_precision, move_network
from segwright.engine.optimizers import Optimizer, OptimizerConfig
from segwright.engine.protocols import Phase
from segwright.engine.schedules import Schedule
from segwright.engine.terms import Term
from segwright.engine.validation import Validation, ValidationConfig
from segwright.errors import InputError, format_list
from segwright.inference.saved import checkpoint_path, read_latest
from segwright.inference.texts import TextModel, TextRecipe
from segwright.losses.basic import cross_entropy
from segwright.losses.dice_ce import pseudo_dice
from segwright.metrics.finding_scores import score_finding, summarise_findings
from segwright.metrics.scores import Scores
from segwright.networks.adapting import Change
from segwright.networks.on_transformer import TextClassifier
from segwright.planning.settings import nest_settings
from segwright.pretraining.fine_tuning import PretrainedStart
from segwright.pretraining.store import pretrained_at
from segwright.randomness import torch_seed
from segwright.reports.caveats import with_caveats
from segwright.reports.history import read_history, seconds_by_part
from segwright.reports.page import Contents, Training, write_report
from segwright.reports.palette import Legend
from segwright.reports.sheets import write_cases
from segwright.runs.job import Job
from segwright.runs.run_folder import RunFolder
from segwright.runs.texts.examples import Texts, TextStream
from segwright.runs.texts.prediction import table_of
from segwright.runs.trainer import Trainer
from segwright.sampling.batch import Batch
from segwright.storage.atomic import make_folder, write_text
from segwright.storage.checkpoint import Checkpoint, read_checkpoint
from segwright.storage.formats import require_format
from segwright.storage.text import read_json
from segwright.version import __version__

FORMAT = 1
_SETTINGS = (
    "task",
    "field",
    "target",
    "batch",
    "class_balance",
    "precision",
    "optimizer",
    "schedule",
    "tensorboard",
    "report",
)
_USUAL = {
    "batch": 32,
    "class_balance": 0.5,
    "optimizer.name": "adamw",
    "optimizer.lr": 5e-4,
    "optimizer.weight_decay": 1e-4,
    "schedule.name": "poly",
}
_SECONDS_TO_CLOSE, _STEPS_A_CASE = 1.5, 0.1
log = logging.getLogger(__name__)


def train_on_texts(job: Job, path: Path, *, quiet: bool) -> tuple[TextModel, Scores]:
    start, folder, ranks = _start_of(job), RunFolder(path), job.ranks
    data = Texts.of(job, finds_patients=_is_split_by_patient(folder))
    recipe = TextRecipe(
        transformer=start.pretraining.transformer,
        tokenizer=start.stored.record["tokenizer"],
        classes=tuple(sorted(set(data.classes.values()))),
        field=job.settings.get("field"),
        target=job.settings.get("target"),
    )
    final, is_done = checkpoint_path(path, "final"), folder.scores.exists()
    ranks.wait()  # all have looked before the first changes anything
    with folder.held(keep=path / "texts.json") if ranks.writes else nullcontext():
        if ranks.writes:
            _require_same(job, folder, data, recipe)
        ranks.wait()
        if is_done:
            log.info("%s is finished already.", path)
            return TextModel(read_checkpoint(final), job.device), folder.read_scores() if ranks.writes else {}
        log.info("Task: classify texts; classes: %s.", format_list(recipe.classes, 8))
        log.info(
            "Cases: %d to train, %d to validate (%s).",
            len(data.split.train),
            len(data.split.validation),
            data.split.how,
        )
        trained = _fitted(job, folder, start, data, recipe, quiet=quiet)
        model = TextModel(trained, job.device)
        if not ranks.writes:
            return model, {}
        trained.write(final)
        return model, _scored(job, folder, model, data)


def _is_split_by_patient(folder: RunFolder) -> bool:
    """Whether to look for patients. A run that has begun keeps its split."""
    path = folder.root / "texts.json"
    has_begun = path.exists() and any(folder.root.glob("checkpoints/[!.]*"))
    return not has_begun or read_json(path).get("by_patient", False)


def _start_of(job: Job) -> PretrainedStart:
    if odd := [
        key
        for key, value in job.settings.items()
        if key.partition(".")[0] not in _SETTINGS or (key == "task" and value != "classify")
    ]:
        raise InputError(f"{odd[0]} is not for classifying texts. That takes {', '.join(_SETTINGS[1:])}.")
    if job.each_fold or len(job.data) > 1 or job.own.metrics:
        raise InputError("Texts train from one file and on one fold at a time, with no metrics of your own.")
    if not job.init or not (stored := pretrained_at(job.init)):
        raise InputError(
            f"{job.data[0]}: texts need a pre-trained encoder. Run segwright pretrain, and give its folder to --init."
        )
    (start := PretrainedStart(job.init, stored)).require("text")
    return start


def _require_same(job: Job, folder: RunFolder, data: Texts, recipe: TextRecipe) -> None:
    """`texts.json` says what the run is."""
    content = json.dumps(
        [sorted(data.texts.items()), sorted(data.classes.items()), [case.name for case in data.split.validation]]
    )
    encoder = recipe.model_dump_json(include={"transformer", "tokenizer"}, exclude_defaults=True)
    own = {
        "format": FORMAT,
        "data": hashlib.sha256(content.encode()).hexdigest(),
        "encoder": hashlib.sha256(encoder.encode()).hexdigest(),
        "seed": job.seed,
        "budget": job.budget.model_dump(),
        "settings": {
            key: value for key, value in job.settings.items() if not key.startswith(("task", "tensorboard", "report"))
        },
    }
    if data.by_patient:
        own["by_patient"] = True
    if not (path := folder.root / "texts.json").exists():
        if folder.record.exists():
            raise InputError(f"{folder.root}: holds a run on images. Give another folder.")
        folder.require_free(job)
    elif any(folder.root.glob("checkpoints/[!.]*")):
        require_format(path, (before := read_json(path)).get("format"), FORMAT)
        if other := [key for key in own if own[key] != before.get(key)]:
            raise InputError(
                f"{folder.root}: holds a run that differs in its {other[0]}. To start afresh, give another folder."
            )
    write_text(path, json.dumps(own, indent=1) + "\n")


def _fitted(
    job: Job, folder: RunFolder, start: PretrainedStart, data: Texts, recipe: TextRecipe, *, quiet: bool
) -> Checkpoint:
    settings, vocabulary, latest = (
        nest_settings(_USUAL | job.settings),
        Vocabulary(recipe.tokenizer),
        read_latest(folder.root),
    )
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(torch_seed(job.seed, "weights"))
        network = TextClassifier(recipe.transformer, len(recipe.classes))
    start.loaded(network, "text", Change(0, 0, 0, ()))

    def stream(cases: Sequence[Case], balance: float) -> TextStream:
        names = [case.name for case in cases]
        labels = np.array([[data.classes[name] == other for other in recipe.classes] for name in names], np.float32)
        chances = (labels @ labels.sum(0)).astype(float) ** -balance
        encoded = [vocabulary.encoded(data.texts[name]) for name in names]
        return TextStream(
            names,
            encoded,
            labels,
            chances / chances.sum(),
            vocabulary,
            recipe.transformer.words,
            settings["batch"],
            job.seed,
            job.device,
        )

    def objective(model: nn.Module, batch: Batch) -> dict[str, Term]:
        logits, target = model(**batch.inputs)[..., None], batch.targets["classes"]
        watched = (
            {}
            if model.training
            else {"pseudo_dice": pseudo_dice(logits, target, range(len(recipe.classes)), regions=False)}
        )
        return {"cross_entropy": cross_entropy(logits, target)} | watched

    earlier = latest.record["seconds"] if latest else 0
    about = {"task": "classify", "release": __version__, "text": recipe.model_dump(mode="json")}
    phase = Phase(
        stream=stream(data.split.train, settings["class_balance"]),
        objective=objective,
        optimizer=Optimizer(OptimizerConfig(**settings["optimizer"])),
        schedule=Schedule(**settings["schedule"]),
    )
    validation = Validation(
        ValidationConfig(batches=4), stream(data.split.validation, 0), objective, "pseudo_dice", recipe.classes
    )
    sitting = Trainer(
        move_network(network, job.device),
        [phase],
        [validation, *job.own.plugins],
        folder=folder,
        about=about,
        latest=latest,
        elapsed=lambda: earlier + time.monotonic() - job.began,
        ranks=job.ranks,
        seed=job.seed,
        precision=settings.get("precision", fastest_precision(job.device)),
        epoch=math.ceil(len(data.split.train) / settings["batch"]),
        tensorboard=job.settings.get("tensorboard.enabled", True),
        quiet=quiet,
    )
    loop, deadline = sitting.loop, job.deadline - earlier - _SECONDS_TO_CLOSE
    if job.budget.steps:
        sitting.run(by_steps(job.budget.steps))
    else:
        sitting.run(by_clock(deadline, progress=loop.progress, spare_steps=_STEPS_A_CASE * len(data.split.validation)))
    loop.finish()
    return Checkpoint(
        about | {"step": loop.step}, {f"model/{name}": value for name, value in network.state_dict().items()}
    )


def _scored(job: Job, folder: RunFolder, model: TextModel, data: Texts) -> Scores:
    classes, private = model.recipe.classes, job.settings.get("report.private", False)
    found = {case.name: model.finding(data.texts[case.name]) for case in data.split.validation}
    cases = {
        name: score_finding("classify", own, Prediction(name=data.classes[name]), classes)
        for name, own in found.items()
    }
    facts = {"split": data.split.how, "held_out": set(data.split.train).isdisjoint(data.split.validation)}
    scores = with_caveats(summarise_findings("classify", cases) | facts)
    history = read_history(folder.log)
    make_folder(folder.masks)
    table_of(model, folder.masks).add(found)
    write_cases(folder.sheet, scores)
    contents = Contents(
        title="Segwright report",
        scores=scores,
        basis=f"Trained on {len(data.split.train)} texts: {data.split.how}.",
        legend=Legend.of([Structure(name=name, values=(n,)) for n, name in enumerate(classes, 1)]),
        warnings=(),
        facts={
            "Command": job.command(private=private),
            "Versions": f"Segwright {__version__}",
        },
        training=Training(
            history=history,
            plan=[
                (key, str(value), "Set by you." * (key in job.settings))
                for key, value in (_USUAL | job.settings).items()
            ],
            seconds=seconds_by_part(history, 0),
            on_training_cases=job.fold == "all",
            task="classify",
        ),
        private=private,
    )
    write_report(folder.report, contents)
    write_text(folder.scores, json.dumps(scores, indent=1) + "\n")
    return scores
