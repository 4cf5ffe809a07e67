"""A model as one file, in the form that its ending names."""

import logging
from collections.abc import Sequence
from pathlib import Path

from segwright.errors import InputError
from segwright.inference.identity import network_digests
from segwright.inference.saved import read_model
from segwright.inference.texts import TextModel
from segwright.interop.exports.bioimageio import as_package
from segwright.interop.exports.onnx_files import as_onnx
from segwright.interop.loading import load
from segwright.interop.stored_models import packed
from segwright.logs import show_log
from segwright.methods.own_parts import Network
from segwright.predictions.placement import require_safe_file
from segwright.storage.checkpoint import Checkpoint
from segwright.storage.origins import Origin, write_with_origin
from segwright.storage.paths import PathLike, paths_of
from segwright.version import __version__

_ENDINGS = (".safetensors", ".onnx", ".zip")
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
    path = Path(file)
    ending = path.suffix.lower()
    about = {"release": __version__}
    if ending not in _ENDINGS:
        raise InputError(f"{path}: its ending names no form. Give {', '.join(_ENDINGS)}.")
    if (authors or license) and ending != ".zip":
        raise InputError("The authors and the licence are for a bioimage.io package. Give a .zip, or leave them out.")
    require_safe_file(path)
    with show_log(quiet=quiet):
        loaded = load(model, checkpoint=checkpoint, device="cpu", folds=folds, network=network)
        if isinstance(loaded, TextModel):
            if ending != ".safetensors":
                raise InputError(
                    f"A model of texts needs its tokenizer, which {ending} cannot hold. Give .safetensors."
                )
            stored = read_model(paths_of(model)[0], checkpoint)
            weights = {f"model/{name}": value for name, value in stored.group("model").items()}
            _write(path, Checkpoint({key: stored.record[key] for key in ("task", "text")} | about, weights))
        elif any(part.ensemble.is_graph for part in loaded.parts):
            raise InputError("An ONNX model cannot be exported again. Give the run that it came from.")
        elif ending == ".safetensors":
            if any(part.recipe.own_network for part in loaded.parts):
                log.warning("The file holds no code, so it loads only where your own network is given. ONNX holds it.")
            stored = packed(loaded)
            _write(path, Checkpoint({**about, **stored.record}, stored.tensors))
        elif ending == ".onnx":
            _write(path, as_onnx(loaded, {**about, "networks": network_digests(loaded)}))
        else:
            names = [authors] if isinstance(authors, str) else authors
            _write(path, as_package(loaded, path.stem, names, license))
    return path


def _write(path: Path, content: Checkpoint | bytes) -> None:
    with write_with_origin(path, Origin()) as aside:
        if isinstance(content, Checkpoint):
            content.write(aside)
        else:
            aside.write_bytes(content)
