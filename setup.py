"""Builds the op with CMake and the pattern and recipe protos with protoc."""

import importlib.metadata
import importlib.util
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import cmake
import ninja
import nlohmann_json
import pybind11
from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
# The op uses TensorFlow's C++ API, so a build serves only the minor version that it was compiled against.
TENSORFLOW = ".".join(importlib.metadata.version("tensorflow").split(".")[:2])
# Generated code refuses a protobuf runtime that is older than its protoc.
PROTOBUF = next(line for line in importlib.metadata.requires("grpcio-tools") or [] if line.startswith("protobuf"))


class BuildOp(build_ext):
    """Writes everything that is generated into the package, and beside the sources too: Python started in the
    checkout imports those in place of the installed package.
    """

    def run(self) -> None:
        libraries = self.build_libraries()
        for root in [ROOT] if self.inplace or self.editable_mode else [ROOT, Path(self.build_lib).resolve()]:
            package = root / "model_modifier"
            runtime = (root / "runtime" if root == ROOT else root) / "model_modifier_runtime"
            for folder in (package, runtime):
                folder.mkdir(parents=True, exist_ok=True)
            runpy.run_path(str(ROOT / "proto" / "compile_protos.py"))["compile_protos"](root)
            for library in libraries:
                folder = runtime if library.name.startswith("_encoder") else package
                # A new file, so that a running process keeps the library that it has mapped.
                Path(shutil.copy(library, folder / f"{library.name}.partial")).replace(folder / library.name)
            (package / "tensorflow_version.txt").write_text(TENSORFLOW)

    def build_libraries(self) -> list[Path]:
        tensorflow = importlib.util.find_spec("tensorflow")
        assert tensorflow and tensorflow.origin
        folder = Path(os.environ.get("MODEL_MODIFIER_BUILD_DIR") or self.build_temp).resolve()
        settings = {
            "CMAKE_MAKE_PROGRAM": Path(ninja.BIN_DIR) / "ninja",
            "TF_ROOT": Path(tensorflow.origin).parent,
            "JSON_ROOT": Path(nlohmann_json.__file__).parent / "include",
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        command = Path(cmake.CMAKE_BIN_DIR) / "cmake"
        options = [f"-D{name}={value}" for name, value in settings.items()] + os.environ.get("CMAKE_ARGS", "").split()
        # pip builds in a new environment each time, so the headers that an earlier build found are gone.
        subprocess.run([command, "-S", ROOT, "-B", folder, "-G", "Ninja", "-U*_INCLUDE_DIR", *options], check=True)
        subprocess.run([command, "--build", folder, "--target", "_native", "_encoder"], check=True)
        return sorted(folder.glob("*.so"))


setup(
    ext_modules=[Extension("model_modifier._native", sources=[])],
    # The runtime comes along, so that the kernels are compiled once and no second distribution has to be found.
    packages=[
        *find_namespace_packages(include=["model_modifier*"]),
        *find_namespace_packages("runtime", include=["model_modifier*"]),
    ],
    package_dir={"model_modifier": "model_modifier", "model_modifier_runtime": "runtime/model_modifier_runtime"},
    cmdclass={"build_ext": BuildOp},
    # tokenizers 1 has another API, and the `transformers` that can export to TensorFlow needs the old one.
    install_requires=[
        f"tensorflow=={TENSORFLOW}.*",
        PROTOBUF,
        "numpy",
        "tokenizers>=0.21,<1",
        "transformers>=4.49",
        "tqdm",
    ],
)
