"""Find a public model's files: in a folder, or by its name on Hugging Face. Only that name is ever sent."""

import re
from pathlib import Path

from segwright.errors import InputError


def fetch_file(name: str, file: str) -> Path:
    """Return a model's file. `name` is that file, a folder with it, or `NAME[@REVISION]` on Hugging Face."""
    if Path(name).exists():
        path = Path(name) if Path(name).is_file() else Path(name, file)
        if not path.is_file():
            raise InputError(f"{name}: holds no {file}. Give a model's folder as Hugging Face saves it.")
        return path
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w.-]+)?", name):
        raise InputError(f"{name}: does not exist, and is not a name on Hugging Face. Check the path.")
    from huggingface_hub import hf_hub_download

    repository, _, revision = name.partition("@")
    try:
        return Path(hf_hub_download(repository, file, revision=revision or None))
    except Exception as error:  # the exception types depend on the hub's HTTP library
        raise InputError(
            f"{name}: is no folder here, and Hugging Face gave no {file} by that name ({type(error).__name__}). "
            "Check the name and the connection, or download the model and give its folder."
        ) from error
