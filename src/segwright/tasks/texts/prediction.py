"""The classes of the texts in some files."""

from collections.abc import Sequence
from pathlib import Path

from segwright.datasets.texts import names_of, read_records
from segwright.inference.texts import TextModel
from segwright.storage.atomic import make_folder
from segwright.tasks.predicting.finding_files import Covered, FindingTable, class_header


def predict_texts(model: TextModel, inputs: Sequence[Path], out: Path, share: slice) -> list[Path]:
    table, texts = table_of(model, out), dict[str, str]()
    table.earlier_rows()
    for path in inputs:
        records, found = read_records(path, model.recipe.field)
        named = {
            f"{path.stem}_" * (len(inputs) > 1) + name: found[n] for n, name in names_of(records).items() if n in found
        }
        texts |= named
    make_folder(out)
    table.add({name: model.finding(text) for name, text in list(texts.items())[share]})
    return [table.path]


def table_of(model: TextModel, out: Path) -> FindingTable:
    recipe = model.recipe
    return FindingTable(
        out, "classify", class_header(recipe.classes), Covered(target=recipe.target, field=recipe.field or "text")
    )
