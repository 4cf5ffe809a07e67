"""What programs may rely on. `promised.json` only ever grows: add to it what a change makes public."""

import inspect
import json
from pathlib import Path

import typer

import segwright
from segwright.cli.main import app
from segwright.inference.model import Details, Model
from segwright.inference.options import Adjustments
from segwright.inference.texts import TextModel
from segwright.planning.settings import FIELDS, setting_fields
from segwright.pretraining.plan import FIELDS as PRETRAINING

PROMISED = Path(__file__).with_name("promised.json")
HOOKS = ("before_step", "before_update", "rate", "after_step", "finish")


def arguments(function):
    """With their defaults. A star marks those that must be named."""
    return " ".join(
        "*" * (p.kind is p.KEYWORD_ONLY) + p.name + (f"={p.default!r}" if p.default is not p.empty else "")
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    )


def surface():
    verbs = {name: each for name in segwright.__all__ if inspect.isfunction(each := getattr(segwright, name))}
    parts = [Model.predict, Model.details, TextModel.predict, segwright.Volume.from_spacing, segwright.Volume.save]
    parts += [segwright.Method.applied, segwright.Stop, segwright.Term, *(getattr(segwright.Plugin, h) for h in HOOKS)]
    found = {name: arguments(each) for name, each in (verbs | {part.__qualname__: part for part in parts}).items()}
    found["Volume"] = " ".join(arguments(segwright.Volume).split()[:2])
    for verb, command in typer.main.get_command(app).commands.items():
        found[f"segwright {verb}"] = " ".join(word for p in command.params for word in (*p.opts, *p.secondary_opts))
    lists = {"names": segwright.__all__, "Details": Details.__annotations__, "settings": FIELDS}
    lists |= {"settings of pretrain": PRETRAINING, "settings of predict": dict(setting_fields(Adjustments))}
    return found | {name: " ".join(sorted(words)) for name, words in lists.items()}


def test_the_public_surface_is_what_was_promised():
    assert surface() == json.loads(PROMISED.read_text())


def test_each_public_name_is_in_the_manual():
    page = (Path(__file__).parents[1] / "docs/reference/python.md").read_text("utf-8")
    assert [name for name in segwright.__all__ if f"`{name}" not in page] == []
