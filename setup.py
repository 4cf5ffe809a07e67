"""Build the C kernels, once for each instruction set. Without a compiler, the package installs without them."""

import shutil
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

FOLDER = Path("src/segwright/kernels")
FLAGS = ["-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno"]
X86_BUILDS = {"avx2": ["-mavx2", "-mfma"], "avx512": ["-mavx512f", "-mfma", "-mprefer-vector-width=512"]}
ARM_BUILDS = {"neon": []}


class BuildKernels(build_ext):
    """Builds plain C libraries for `ctypes`. They use neither Python's headers nor PyTorch's."""

    def build_extensions(self) -> None:
        self.parallel = None  # the builds share the names of their object files
        clang = shutil.which("clang-cl")
        if self.compiler.compiler_type == "msvc" and clang:  # Microsoft's compiler has no vector types
            self.compiler.initialize()
            self.compiler.cc = clang
            for extension in self.extensions:
                extension.extra_compile_args = [f"/clang:{flag}" for flag in extension.extra_compile_args]
        super().build_extensions()

    def get_export_symbols(self, extension: Extension) -> list[str]:
        return []


def list_extensions() -> list[Extension]:
    platform = sysconfig.get_platform()
    builds = {}
    if platform.endswith(("x86_64", "amd64")):
        builds = X86_BUILDS
    elif platform.endswith(("aarch64", "arm64", "universal2")):
        builds = ARM_BUILDS
    return [
        Extension(
            f"segwright.kernels.lib-{name}",
            sources=sorted(path.as_posix() for path in FOLDER.glob("*.c")),
            depends=sorted(path.as_posix() for path in FOLDER.glob("*.h")),
            extra_compile_args=FLAGS + flags,
            py_limited_api=True,
            optional=True,
        )
        for name, flags in builds.items()
    ]


setup(
    ext_modules=list_extensions(),
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
