"""Builds npu_ops._C. Needs a C++17 compiler and libgomp, but not torch."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nanobind
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CSRC = Path("csrc")
NANOBIND = Path(nanobind.source_dir()).parent
COMMON_FLAGS = (CSRC / "flags.txt").read_text().split()
FLAGS_MARK = "// flags:"


def own_flags(source: str) -> list[str]:
    """Return the instruction-set flags that a source file names on its first line."""
    first_line = Path(source).read_text(encoding="utf-8").partition("\n")[0]
    return first_line.removeprefix(FLAGS_MARK).split() if first_line.startswith(FLAGS_MARK) else []


class BuildWithOwnFlags(build_ext):
    """Compiles each file with its own flags, so the result runs on any CPU of the architecture."""

    def build_extension(self, ext: Extension) -> None:
        def compile_one(source: str) -> str:
            [compiled] = self.compiler.compile(
                [source],
                output_dir=self.build_temp,
                include_dirs=ext.include_dirs,
                extra_postargs=[*COMMON_FLAGS, *own_flags(source)],
            )
            return compiled

        sources = [str(NANOBIND / "src" / "nb_combined.cpp"), *ext.sources]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, sources))
        self.compiler.link_shared_object(
            objects,
            self.get_ext_fullpath(ext.name),
            extra_postargs=["-l:libgomp.so.1"],
            target_lang="c++",
        )


patterns = ["*/*.cpp", "ops/*/*.cpp", f"isa/{platform.machine()}/*.cpp"]
setup(
    ext_modules=[
        Extension(
            "npu_ops._C",
            sources=sorted(str(path) for pattern in patterns for path in CSRC.glob(pattern)),
            include_dirs=[
                str(CSRC),
                nanobind.include_dir(),
                str(NANOBIND / "ext" / "robin_map" / "include"),
            ],
        )
    ],
    cmdclass={"build_ext": BuildWithOwnFlags},
)
