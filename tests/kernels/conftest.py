"""The builds of the kernels that each test runs on: the installed one, and others in a process of their own."""

import ctypes
import platform
import shutil
import struct
import subprocess
import sys
from collections import defaultdict
from functools import partial
from itertools import starmap
from pathlib import Path

import pytest

from segwright.kernels import library

KERNELS = Path(library.__file__).parent
SOURCES = [Path(__file__).with_name("runner.c"), *sorted(set(KERNELS.glob("*.c")) - {KERNELS / "scratch.c"})]
SANITIZERS = ["gcc", "-O1", "-w", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
BUILDS = {
    "sanitized-8-lanes": ([*SANITIZERS, "-DLANES=8"], []),
    "sanitized-16-lanes": ([*SANITIZERS, "-DLANES=16"], []),  # AVX-512's code, with narrower instructions
    "neon": (["aarch64-linux-gnu-gcc", "-O3"], ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]),
}


def pack(*numbers):
    return struct.pack(f"<{len(numbers)}q", *numbers)


def launch_in(process, function, items, job):
    """Have runner.c do a job, and copy its arrays back."""
    pointers = defaultdict(list)
    for name, tensor in job.tensors.items():
        span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        pointers[tensor.data_ptr(), span * tensor.element_size()].append((-1, getattr(type(job), name).offset))
    for row, (weights, update, size, columns) in enumerate(
        job.tensors["layers"].tolist() if function == "muon" else ()
    ):
        pointers[weights, 4 * size * columns].append((0, 32 * row))  # the table of layers is the first array
        pointers[update, 4 * size * columns].append((0, 32 * row + 8))
    request = [pack(len(function) + 1), function.encode() + b"\0", pack(items, ctypes.sizeof(job)), bytes(job)]
    request.append(pack(len(pointers)))
    for (address, size), places in pointers.items():
        request += [pack(size), ctypes.string_at(address, size), pack(len(places)), *starmap(pack, places)]
    process.stdin.write(b"".join(request))
    process.stdin.flush()
    for address, size in pointers:
        answer = process.stdout.read(size)
        assert len(answer) == size, process.stderr.read().decode()
        ctypes.memmove(address, answer, size)


def compile_runner(compiler, folder):
    folder.mkdir()
    subprocess.run(
        [*compiler, "-rdynamic", f"-I{KERNELS}", *SOURCES, "-o", folder / "runner", "-lm", "-ldl"], check=True
    )


@pytest.fixture(scope="module")
def installed():
    if library.find_instruction_set() is None or (platform.system() == "Windows" and not shutil.which("clang-cl")):
        pytest.skip("the kernels need AVX2 or NEON, and GCC or Clang")
    assert library.load_library(), "the kernels were not built: install again, with -v to see the compiler's errors"


@pytest.fixture(
    scope="module", params=["installed", *(pytest.param(name, marks=pytest.mark.integration) for name in BUILDS)]
)
def build(request, make_once):
    if request.param == "installed":
        yield request.getfixturevalue("installed")
        return
    compiler, emulator = BUILDS[request.param]
    programs = [compiler[0], *emulator[:1]]
    if sys.platform != "linux" or not all(map(shutil.which, programs)):
        pytest.skip(f"needs Linux with {' and '.join(programs)}")
    runner = make_once(f"kernels-{request.param}", partial(compile_runner, compiler)) / "runner"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*emulator, runner], **pipes) as process, pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "launch", partial(launch_in, process))
        patch.setattr(library, "load_library", lambda: process)
        yield
