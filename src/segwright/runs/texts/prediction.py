"""The classes of the texts in some files."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from segwright.data.texts import names_of, read_records
from segwright.inference.identity import model_digest
from segwright.inference.texts import TextModel
from segwright.predictions.finding_files import Covered, FindingTable, class_header
from segwright.predictions.output_folder import holding_folder
from segwright.predictions.overwriting import Outputs
from segwright.storage.digests import digest_of


def predict_texts(model: TextModel, inputs: Sequence[Path], out: Path, share: slice, *, overwrite: bool) -> list[Path]:
    texts: dict[str, str] = {}
    for path in inputs:
        records, found = read_records(path, model.recipe.field)
        prefix = f"{path.stem}_" if len(inputs) > 1 else ""
        texts |= {prefix + name: found[row] for row, name in names_of(records).items() if row in found}
    names = list(texts)[share]
    table = table_of(model, out)
    finding = cache(lambda name: model.finding(texts[name]))
    outputs = Outputs(
        folder=out,
        model=model_digest(model),
        input_digest=lambda name: digest_of(texts[name]),
        files=dict.fromkeys(names, ()),
        tables={table.path: table.header},
        reproduces=lambda name, _: table.holds(name, finding(name)),
    )
    with holding_folder(outputs, overwrite=overwrite) as written:
        table.add({name: finding(name) for name in names}, outputs.origin(*names))
        written.update(names)
    return [table.path]


def table_of(model: TextModel, out: Path) -> FindingTable:
    recipe = model.recipe
    return FindingTable(
        out, "classify", class_header(recipe.classes), Covered(target=recipe.target, field=recipe.field or "text")
    )
