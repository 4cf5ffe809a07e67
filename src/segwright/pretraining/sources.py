"""Find the samples of a pre-training stage. Each has an id that does not depend on where the data is stored."""

import hashlib
import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from segwright.data.images.stacks import is_stack
from segwright.data.layouts.case_folders import find_mask_folder
from segwright.data.layouts.mask_detection import is_named_like_mask
from segwright.data.naming import list_entries, strip_case_name
from segwright.errors import Faults, InputError, format_list
from segwright.logs import log
from segwright.networks.transformer import Kind
from segwright.randomness import generator
from segwright.texts.records import is_text_file, read_records
from segwright.volumes.formats import sample_checksum
from segwright.volumes.formats.names import exists, file_extension, format_name, image_files, is_collection, subfolders
from segwright.volumes.orientation import count_dims
from segwright.volumes.reading import read

_HELD_OUT_FRACTION = 0.1
_MAX_HELD_OUT = 64
_CONTENT_DIGEST = "content:"
_BYTE_SAMPLES = 16
_BYTES_PER_SAMPLE = 4096


@dataclass(frozen=True)
class Source:
    """The data of one stage."""

    name: str
    kind: Kind
    path: Path
    samples: Mapping[str, Path | str]
    """Files by their names within `path`, or texts by their digests."""
    masks: Mapping[str, Path] = field(default_factory=dict)
    """The files beside the images that are left out, since they are named like masks."""

    def held_out(self) -> list[str]:
        """Return the ids of the held-out samples. They do not depend on the seed, so that runs are comparable."""
        ids = sorted(self.samples)
        count = min(math.ceil(_HELD_OUT_FRACTION * len(ids)), _MAX_HELD_OUT)
        return sorted(ids[index] for index in generator(0, "held out").permutation(len(ids))[:count])

    def find_substitute(self, key: str) -> str:
        """Return the id of the next training sample, to replace a damaged sample."""
        ids = sorted(self.samples.keys() - {key, *self.held_out()}) or [key]
        return ids[bisect(ids, key) % len(ids)]

    def checksums(self, ids: Sequence[str]) -> dict[str, str | None]:
        """Return the checksum of each sample by id, or None if it is missing. A text's checksum is its id."""
        checksums: dict[str, str | None] = {}
        for key in ids:
            sample = self.samples.get(key)
            try:
                checksums[key] = sample_checksum(sample) if isinstance(sample, Path) else sample and key
            except InputError:
                checksums[key] = "damaged"
        return checksums

    def digest(self) -> str:
        """Return a digest of all samples: of their ids, and of each file's size and some of its bytes."""
        digest = hashlib.sha256(self._digest_sizes().encode())
        for _, sample in sorted(self.samples.items()):
            if isinstance(sample, Path):
                digest.update(_sample_bytes(sample))
        return _CONTENT_DIGEST + digest.hexdigest()

    def has_digest(self, digest: str) -> bool:
        """Return whether the samples match `digest`. Digests from earlier releases cover only the file sizes."""
        return digest == (self.digest() if digest.startswith(_CONTENT_DIGEST) else self._digest_sizes())

    def restore_samples(self, digest: str) -> "Source":
        """Return the samples of a stage that started with `digest`. Earlier releases counted masks as samples."""
        return self if digest.startswith(_CONTENT_DIGEST) else replace(self, samples={**self.samples, **self.masks})

    def _digest_sizes(self) -> str:
        sizes = [
            (key, sample.stat().st_size) if isinstance(sample, Path) and sample.is_file() else key
            for key, sample in self.samples.items()
        ]
        return hashlib.sha256(repr(sorted(sizes, key=str)).encode()).hexdigest()


def open_source(name: str, path: Path, field: str | None, dims: int | None = None) -> Source:
    """Return a stage's samples, reading only their headers. `dims` decides whether a folder is one volume."""
    if not exists(path):
        raise InputError(f"{path}: does not exist. If it has moved, give its new place.")
    if is_text_file(path):
        texts = read_records(path, field)[1].values()
        if all(file_extension(Path(text)) for text in texts):
            raise InputError(f"{path}: its field {field} names images, and holds no text. Give their folder.")
        return Source(name, "text", path, {hashlib.sha256(text.encode()).hexdigest()[:16]: text for text in texts})
    if field:
        raise InputError(f"{path}: is no text file, so it has no field {field}. Give a .txt, .csv or .jsonl file.")
    files = _find_images(path, stacks=dims != 2)
    masks = _find_masks(files)
    images = {key: file for key, file in files.items() if key not in masks}
    if masks:
        log.info("%s: left out, since they are named like masks: %s.", path, format_list(masks))
    stacks = [file.name for file in images.values() if is_collection(file) and format_name(file) == "slices"]
    if stacks and not dims:
        message = "%s: the folders %s are taken as volumes. If they hold separate pictures, add dims: 2."
        log.warning(message, path, format_list(stacks))
    faults = Faults()
    by_dims = defaultdict(list)
    for file in images.values():
        with faults.collect():
            by_dims[count_dims(read(file))].append(file.name)
    faults.refuse()
    if len(by_dims) > 1:
        kinds = f"2D images ({format_list(by_dims[2])}) with 3D ({format_list(by_dims[3])})"
        raise InputError(f"{path}: mixes {kinds}. Give each kind a stage.")
    if dims and dims not in by_dims:
        raise InputError(f"{path}: holds no {dims}D images. Correct dims, or leave it out.")
    return Source(name, "2d" if 2 in by_dims else "3d", path, images, masks)


def _find_images(path: Path, *, stacks: bool) -> dict[str, Path]:
    """Return the image files by id, from the images folder if there is one. `stacks` reads slice folders as volumes."""
    if not is_collection(path):
        return {path.name: path}
    root = next((folder for folder in subfolders(path) if folder.name.lower() in ("images", "imagestr")), path)

    def search(entry: Path) -> list[Path]:
        if not is_collection(entry) or (stacks and is_stack(entry)):
            return [entry]
        folders = [folder for folder in subfolders(entry) if folder != find_mask_folder(entry)]
        return image_files(entry) + [file for folder in folders for file in search(folder)]

    return {file.relative_to(root).as_posix(): file for entry in list_entries(root) for file in search(entry)}


def _find_masks(files: Mapping[str, Path]) -> dict[str, Path]:
    """Return the files that are named like masks and share a folder with an image."""
    masks = {
        key: file for key, file in files.items() if is_named_like_mask(strip_case_name(file.name, file.parent.name))
    }
    folders_with_images = {file.parent for key, file in files.items() if key not in masks}
    return {key: file for key, file in masks.items() if file.parent in folders_with_images}


def _sample_bytes(path: Path) -> bytes:
    """Return blocks spread over a file, or over a folder's middle file. The last block contains gzip's checksum."""
    files = [path] if path.is_file() else sorted(file for file in path.rglob("[!.]*") if file.is_file())
    if not files:  # an array within a container
        return b""
    file = files[len(files) // 2]
    last = max(file.stat().st_size - _BYTES_PER_SAMPLE, 0)
    blocks = []
    with file.open("rb") as stream:
        for offset in sorted({last * index // (_BYTE_SAMPLES - 1) for index in range(_BYTE_SAMPLES)}):
            stream.seek(offset)
            blocks.append(stream.read(_BYTES_PER_SAMPLE))
    return b"".join(blocks)
