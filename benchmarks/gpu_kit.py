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

from data import public_set
from safetensors.torch import load_file, save_file

from segwright.networks.resnet import IMAGENET, ResNet18

ROOT = Path(__file__).resolve().parents[1]
KIT = ROOT / ".kit"
LIMIT = 64 * 2**20
MARGIN = 2**19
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
    folder = KIT / "hub" / f"models--{repository.replace('/', '--')}" / "snapshots" / revision
    folder.mkdir(parents=True)
    weights = {name: x for name, x in load_file(ResNet18().fetch_weights()).items() if not name.startswith("fc.")}
    save_file({name: x.half() if x.ndim == 4 else x for name, x in weights.items()}, folder / "model.safetensors")


def compress(files: list[Path]) -> bytes:
    """Return the files as a tar.xz. NIfTI is stored without its gzip, which xz far outdoes."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for file in files:
            content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
            entry = tarfile.TarInfo(file.relative_to(public_set("mr-acdc").parent).as_posix().removesuffix(".gz"))
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return lzma.compress(archive.getvalue(), preset=3)


def count_bytes() -> int:
    listed = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(listed, cwd=ROOT, check=True, capture_output=True, text=True).stdout.split("\0")
    return sum(file.stat().st_size for file in (*map(ROOT.joinpath, names), *KIT.rglob("*")) if file.is_file())


def pack_data() -> None:
    """Store two sets whole, and as many patients of mr-acdc as then fit."""
    (KIT / "data").mkdir()
    for name in ("hippocampus", "abdomen-totalseg"):
        (KIT / f"data/{name}.tar.xz").write_bytes(compress(sorted(public_set(name).rglob("*.*"))))
    acdc = public_set("mr-acdc")
    files = sorted([*acdc.glob("images/*"), *acdc.glob("labels/*")], key=lambda file: file.name)
    patients = [(name, list(group)) for name, group in groupby(files, lambda file: file.name.partition("_")[0])]
    free = LIMIT - MARGIN - count_bytes()
    packed = 0
    for name, group in patients:
        content = compress(group)
        if len(content) <= free:
            (KIT / f"data/{name}.tar.xz").write_bytes(content)
            free -= len(content)
            packed += 1
    print(f"{packed} of the {len(patients)} patients of mr-acdc fit.")


def main() -> None:
    shutil.rmtree(KIT, ignore_errors=True)
    download_wheels()
    pack_encoder()
    pack_data()
    print(f"{KIT} and the source take {count_bytes() / 2**20:.1f} MiB.")


if __name__ == "__main__":
    main()
