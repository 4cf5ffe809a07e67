"""Pack what the GPU tests and benchmarks need on a machine without a network, into the folder .kit.

    python benchmarks/gpu_kit.py

The kit and the tracked files together stay under 64 MiB. Copy both, and see `benchmarks/with-kit`.
"""

import gzip
import io
import lzma
import shutil
import subprocess
import sys
import tarfile
from importlib.metadata import version
from itertools import groupby
from pathlib import Path

from data import data_folder, public_set
from safetensors.torch import load_file, save

from segwright.networks.resnet import IMAGENET, ResNet18

ROOT = Path(__file__).resolve().parents[1]
KIT = ROOT / ".kit"
LIMIT = 64 * 2**20
MARGIN = 2**21  # an archive of everything needs room for its headers
WHEELS = ("annotated-types", "bioimage-cpp", "nibabel", "pydantic", "pydantic-core", "typing-inspection")
"""What a machine for deep learning tends to lack. The libraries of other formats are imported only for such files."""
PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_27_x86_64", "manylinux2014_x86_64")


def download_wheels() -> None:
    options = ["--quiet", "--no-deps", "--only-binary=:all:", "--python-version=3.12", f"--dest={KIT / 'wheels'}"]
    options += [f"--platform={platform}" for platform in PLATFORMS]
    pins = [f"{name}=={version(name)}" for name in WHEELS]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, *pins], check=True)


def pack_encoder() -> None:
    """Store the weights in fp16, where Hugging Face's cache has them. ImageNet's classifier is not needed."""
    repository, _, revision = IMAGENET.partition("@")
    name = f"hub/models--{repository.replace('/', '--')}/snapshots/{revision}/model.safetensors"
    weights = {key: x for key, x in load_file(ResNet18().fetch_weights()).items() if not key.startswith("fc.")}
    content = save({key: x.half() if x.ndim == 4 else x for key, x in weights.items()})
    (KIT / "data/encoder.tar.xz").write_bytes(compress({name: content}))


def compress(contents: dict[str, bytes]) -> bytes:
    """Return files, by their names, as a tar.xz."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, content in contents.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return lzma.compress(archive.getvalue(), preset=3)


def read_data(files: list[Path]) -> dict[str, bytes]:
    """Return public files by their names. NIfTI loses its gzip, which xz outdoes."""
    contents = {}
    for file in files:
        name = file.relative_to(data_folder()).as_posix()
        contents[name.removesuffix(".gz")] = (
            gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        )
    return contents


def count_bytes() -> int:
    listed = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(listed, cwd=ROOT, check=True, capture_output=True, text=True).stdout.split("\0")
    return sum(file.stat().st_size for file in (*map(ROOT.joinpath, names), *KIT.rglob("*")) if file.is_file())


def pack_data() -> None:
    """Store two sets whole, and as many patients of mr-acdc as then fit."""
    for name in ("hippocampus", "abdomen-totalseg"):
        (KIT / f"data/{name}.tar.xz").write_bytes(compress(read_data(sorted(public_set(name).rglob("*.*")))))
    acdc = public_set("mr-acdc")
    files = sorted([*acdc.glob("images/*"), *acdc.glob("labels/*")], key=lambda file: file.name)
    patients = [(name, list(group)) for name, group in groupby(files, lambda file: file.name.partition("_")[0])]
    free = LIMIT - MARGIN - count_bytes()
    packed = 0
    for name, group in patients:
        content = compress(read_data(group))
        if len(content) <= free:
            (KIT / f"data/{name}.tar.xz").write_bytes(content)
            free -= len(content)
            packed += 1
    print(f"{packed} of the {len(patients)} patients of mr-acdc fit.")


def main() -> None:
    shutil.rmtree(KIT, ignore_errors=True)
    (KIT / "data").mkdir(parents=True)
    download_wheels()
    pack_encoder()
    pack_data()
    print(f"{KIT} and the source take {count_bytes() / 2**20:.1f} MiB.")


if __name__ == "__main__":
    main()
