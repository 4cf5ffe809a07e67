"""`segwright.export`."""

from collections.abc import Sequence
from pathlib import Path

from segwright.api.load import Models, load
from segwright.arguments import check_arguments
from segwright.errors import InputError
from segwright.interop.exports.bioimageio import export_package
from segwright.interop.exports.onnx_files import export_onnx
from segwright.interop.stored_models import pack_model
from segwright.logs import log, show_log
from segwright.networks.custom_architecture import Network
from segwright.predictions.placement import require_safe_file
from segwright.storage.checkpoint import Checkpoint
from segwright.storage.origins import Origin, write_with_origin
from segwright.storage.paths import PathLike
from segwright.version import __version__

_EXTENSIONS = (".safetensors", ".onnx", ".zip")


@check_arguments
def export(
    model: Models,
    file: PathLike,
    *,
    checkpoint: str | None = None,
    folds: int | str | Sequence[int | str] | None = None,
    network: Network | None = None,
    authors: str | Sequence[str] = (),
    license: str | None = None,
    quiet: bool = False,
) -> Path:
    """Write a model as `.safetensors`, as `.onnx`, or as a bioimage.io `.zip`, and return that path.

    Args:
        model: The model or models to export, as for `load`, which also describes `checkpoint`, `folds` and `network`.
        file: The output path. Its extension selects the format.
        authors: The authors of a bioimage.io package.
        license: The SPDX licence identifier of a bioimage.io package.
        quiet: Log only warnings.
    """
    path = Path(file)
    extension = path.suffix.lower()
    metadata = {"release": __version__}
    if extension not in _EXTENSIONS:
        raise InputError(f"{path}: has an unknown extension. Give {', '.join(_EXTENSIONS)}.")
    if (authors or license) and extension != ".zip":
        raise InputError("The authors and the licence are for a bioimage.io package. Give a .zip, or leave them out.")
    require_safe_file(path)
    with show_log(quiet=quiet):
        loaded = load(model, checkpoint=checkpoint, device="cpu", folds=folds, network=network)
        takes_texts = loaded.preprocessor.takes_texts
        if takes_texts and extension != ".safetensors":
            raise InputError(f"A model of texts needs its tokenizer, which {extension} cannot hold. Give .safetensors.")
        if any(part.ensemble.is_onnx for part in loaded.parts):
            raise InputError("An ONNX model cannot be exported again. Give the run that it came from.")
        if extension == ".safetensors":
            if not takes_texts and any(part.ensemble.architecture.is_custom for part in loaded.parts):
                log.warning("The file holds no code, so it loads only where your own network is given. ONNX holds it.")
            stored = pack_model(loaded)
            with write_with_origin(path, Origin()) as temporary:
                Checkpoint({**metadata, **stored.record}, stored.tensors).write(temporary)
            return path
        if extension == ".onnx":
            content = export_onnx(loaded, {**metadata, "networks": loaded.network_digests()})
        else:
            content = export_package(loaded, path.stem, [authors] if isinstance(authors, str) else authors, license)
        with write_with_origin(path, Origin()) as temporary:
            temporary.write_bytes(content)
    return path
