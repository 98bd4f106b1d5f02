"""Builds the native and Cython modules with CMake. Everything else about the package is in pyproject.toml."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NATIVE = "tierbench_kernels.backends.native._native"
CYTHON = "tierbench_kernels.backends.cython"
# CMake builds those of the target's architecture.
CYTHON_SETS = ["avx2", "avx512_base", "avx512_vnni", "avx512_popcount", "neon_base", "neon_dot"]


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        build = Path(self.build_temp).resolve()
        settings = {
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": self.module_path(NATIVE).parent,
            "TIERBENCH_CYTHON_OUTPUT": self.module_path(f"{CYTHON}._driver").parent,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        definitions += shlex.split(os.environ.get("CMAKE_ARGS", ""))
        subprocess.run(["cmake", "-S", Path(__file__).parent, "-B", build, *definitions], check=True)
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(min(os.cpu_count() or 1, 8))
        subprocess.run(["cmake", "--build", build, "--parallel", jobs], check=True)
        self.extensions = [e for e in self.extensions if not e.optional or self.module_path(e.name).exists()]

    def module_path(self, name: str) -> Path:
        return Path(self.get_ext_fullpath(name)).resolve()


setup(
    ext_modules=[
        *(Extension(name, sources=[]) for name in (NATIVE, f"{CYTHON}._driver", f"{CYTHON}._portable")),
        *(Extension(f"{CYTHON}._{name}", sources=[], optional=True) for name in CYTHON_SETS),
    ],
    cmdclass={"build_ext": CMakeBuild},
)
