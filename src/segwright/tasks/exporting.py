"""A model as one file, in the form that its ending names."""

import logging
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from segwright import __version__
from segwright.errors import InputError
from segwright.inference.saved import read_model
from segwright.inference.texts import TextModel
from segwright.interop.exports import MARK
from segwright.interop.exports.bioimageio import as_package
from segwright.interop.exports.onnx_files import as_onnx
from segwright.interop.stored_models import packed
from segwright.methods.own_parts import Network
from segwright.reports.notes import showing_notes
from segwright.storage.atomic import replacing
from segwright.storage.checkpoint import Checkpoint, read_record
from segwright.storage.paths import PathLike, paths_of
from segwright.tasks.loading import load

_ENDINGS = (".safetensors", ".onnx", ".zip")
_MOST_METADATA = 2**20
log = logging.getLogger(__name__)


def export(
    model: PathLike | Sequence[PathLike],
    file: PathLike,
    *,
    checkpoint: str | None = None,
    folds: Sequence[int | str] | None = None,
    network: Network | None = None,
    authors: str | Sequence[str] = (),
    license: str | None = None,
    quiet: bool = False,
) -> Path:
    """Writes a model as `.safetensors`, as `.onnx`, or as a bioimage.io `.zip`, and returns that path.

    `checkpoint`, `folds` and `network` are as for `load`. `authors` and `license`, an SPDX name, are for a package.
    """
    path, about = Path(file), {"release": __version__, "origin": MARK}
    if (ending := path.suffix.lower()) not in _ENDINGS:
        raise InputError(f"{path}: its ending names no form. Give {', '.join(_ENDINGS)}.")
    if (authors or license) and ending != ".zip":
        raise InputError("The authors and the licence are for a bioimage.io package. Give a .zip, or leave them out.")
    if path.is_file() and path.stat().st_size and not _is_export(path):
        raise InputError(f"{path}: exists, and is not an export. Choose another name, or delete it.")
    with showing_notes(quiet=quiet):
        loaded = load(model, checkpoint=checkpoint, device="cpu", folds=folds, network=network)
        if isinstance(loaded, TextModel):
            if ending != ".safetensors":
                raise InputError(
                    f"A model of texts needs its tokenizer, which {ending} cannot hold. Give .safetensors."
                )
            stored = read_model(paths_of(model)[0], checkpoint)
            weights = {f"model/{name}": value for name, value in stored.group("model").items()}
            Checkpoint({key: stored.record[key] for key in ("task", "text")} | about, weights).write(path)
        elif any(part.ensemble.is_graph for part in loaded.parts):
            raise InputError("An ONNX model cannot be exported again. Give the run that it came from.")
        elif ending == ".safetensors":
            if any(part.recipe.own_network for part in loaded.parts):
                log.warning("The file holds no code, so it loads only where your own network is given. ONNX holds it.")
            stored = packed(loaded)
            Checkpoint({**about, **stored.record}, stored.tensors).write(path)
        else:
            names = [authors] if isinstance(authors, str) else authors
            content = as_onnx(loaded, about) if ending == ".onnx" else as_package(loaded, path.stem, names, license)
            with replacing(path) as aside:
                aside.write_bytes(content)
    return path


def _is_export(path: Path) -> bool:
    if path.suffix.lower() == ".onnx":  # its metadata comes last
        return MARK.encode() in path.read_bytes()[-_MOST_METADATA:]
    with suppress(InputError, zipfile.BadZipFile):
        if path.suffix.lower() != ".zip":
            return read_record(path).get("origin") == MARK
        with zipfile.ZipFile(path) as archive:
            return archive.comment == MARK.encode()
    return False
