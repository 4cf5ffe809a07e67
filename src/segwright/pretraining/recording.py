"""What a pre-training run records of its stages before they train."""

import logging
from collections.abc import Callable, Sequence

from segwright.data.vocabulary import Vocabulary
from segwright.engine.budget import Budget
from segwright.errors import InputError, format_list
from segwright.interop.hub import fetched
from segwright.pretraining.config import Entry, begun_stages, require_same_data
from segwright.pretraining.sources import Source
from segwright.pretraining.store import Record, Stage, Store
from segwright.storage.text import read_text

log = logging.getLogger(__name__)


def recorded(
    store: Store, entries: Sequence[Entry], sources: Sequence[Source], budget: Budget, fresh: Callable[[], Record]
) -> Record:
    """The run's record, with this command's stages after those that have begun. `fresh` makes a new run's."""
    before = store.read()
    if before is None and (
        taken := [
            p.name
            for p in store.root.iterdir()
            if p.name in ("run.json", "stages", "stages.json", "report.html", "cache")
        ]
    ):
        raise InputError(f"{store.root}: is no pre-training run, and holds {format_list(taken)}. Give another folder.")
    begun = begun_stages(store, before) if before else 0
    if before and begun:
        require_same_data(store, before, sources)
    else:
        before = fresh()
    stages, finished = list(before.stages[:begun]), sum(map(len, store.finished(before))) if begun else 0
    if finished < begun and stages[-1].budget != budget:
        raise InputError(
            f"{store.root}: its stage {stages[-1].name} began with {stages[-1].budget}. To continue it, give the same."
        )
    continues = finished < len(before.stages) and before.stages[finished].budget == budget
    for entry, source in list(zip(entries, sources, strict=True))[begun:]:
        if len(source.samples) == 1:
            log.warning("The stage %s has one sample, so its loss is measured on what it trains on.", entry.name)
        stages.append(
            Stage(
                name=entry.name,
                kind=source.kind,
                data=str(entry.data.resolve()),
                field=entry.field,
                samples=len(source.samples),
                digest=source.digest(),
                held_out=source.marks(source.held_out()),
                round=before.stages[finished].round if continues else finished,
                budget=budget,
            )
        )
    if before.plan.network == "unet" and (
        odd := [s.name for s in stages if s.kind == "text" or s.kind != stages[0].kind]
    ):
        raise InputError(
            f"The stage {odd[0]}: a U-Net takes either 2D or 3D images, and no text. "
            "Leave it out, or use the transformer."
        )
    keeps_words = any(stage.kind == "text" for stage in stages[:begun])
    return _with_vocabulary(before.model_copy(update={"stages": tuple(stages)}), sources, keeps_words)


def _with_vocabulary(record: Record, sources: Sequence[Source], keeps_words: bool) -> Record:
    """It is named, or learnt from the first stage of text, without the held-out samples."""
    first = next((n for n, source in enumerate(sources) if source.kind == "text"), None)
    if keeps_words or first is None:
        return record
    plan, texts = record.plan, sources[first].samples
    if plan.tokenizer:
        vocabulary = Vocabulary(read_text(fetched(plan.tokenizer, "tokenizer.json")))
    else:
        training = [
            str(texts[key]) for key in sorted(texts) if key not in record.stages[first].held_out or len(texts) == 1
        ]
        vocabulary = Vocabulary.learnt(training, plan.transformer.vocabulary)
    plan = plan.model_copy(update={"transformer": plan.transformer.model_copy(update={"vocabulary": vocabulary.size})})
    return record.model_copy(update={"plan": plan, "tokenizer": vocabulary.stored})
