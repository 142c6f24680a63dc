"""Builds the extension. The metadata is in pyproject.toml.

FUSEWISE_CUDA=0|1     never or always build the CUDA kernels
FUSEWISE_UNITY=0      compile every file by itself: slower in full, faster after an edit
FUSEWISE_WERROR=1     make warnings errors
FUSEWISE_SANITIZE=1   build the CPU kernels with AddressSanitizer and UBSan
TORCH_CUDA_ARCH_LIST  the GPUs to build for; by default those that are visible
"""

import copy
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from setuptools import Extension, setup

ROOT = Path(__file__).resolve().parent
OLDEST_TORCH = "torch>=2.11"
# With no GPU to ask: those of these that the toolkit knows. Any other card from sm_90 on compiles
# the PTX once, when it first loads it.
DEFAULT_ARCHITECTURES = ("7.5", "8.0", "8.9", "9.0+PTX", "10.0", "12.0")


# Each of these is compiled as one file, since its sources take less time than their headers do.
UNITY_BUILDS = {
    "op_layer.cpp": ("call", "tensor", "dispatch", "ops", "products", "python"),
    "small_kernels.cu": ("cuda/common", "cuda/moe", "cuda/loss", "cuda/dropout", "cuda/fp8"),
}

# Its instructions exist on sm_90 alone, so it is compiled for that, whatever the other targets.
GEMM_FOLDER = "csrc/cuda/gemm/"
GEMM_FLAGS = ["-gencode=arch=compute_90a,code=sm_90a", "-DNDEBUG"]


def installers_path() -> list[str]:
    """The module path of the Python that runs pip.

    pip hides it from an isolated build, by replacing PYTHONPATH and turning the user's site off, or
    with a virtual environment. So this starts that Python again, as pip's own process was started.
    """
    parent = Path(f"/proc/{os.getppid()}")
    entries, arguments = (
        os.fsdecode((parent / name).read_bytes()).split("\0") for name in ("environ", "cmdline")
    )
    python = arguments[0] if (parent / "exe").samefile(sys.executable) else sys.executable
    environment = {name: value for name, _, value in (e.partition("=") for e in entries) if name}
    command = [python, "-c", "import json, sys; print(json.dumps(sys.path[1:]))"]
    printed = subprocess.check_output(command, env=environment, cwd=parent / "cwd")
    return json.loads(printed.splitlines()[-1])


def find_torch() -> bool:
    """Make the user's torch importable, also from pip's isolated build environment."""
    if importlib.util.find_spec("torch"):
        return True
    folders = installers_path()
    if not any(Path(folder, "torch", "__init__.py").exists() for folder in folders):
        return False
    sys.path.extend(folders)
    return True


def refuse_isolated_uv() -> None:
    """uv builds in an environment of its own, which says nothing about the one it installs into."""
    # Its build environments lie in a folder of its cache, such as builds-v0.
    if "UV" in os.environ and Path(sys.prefix).parent.name.startswith("builds-"):
        raise SystemExit(
            "fusewise must be built against the torch that will import it, which uv hides. Run:\n"
            "  uv pip install torch numpy setuptools ninja\n"
            "  uv pip install --no-deps nvidia-cutlass==4.2.0.0\n"
            "  uv pip install --no-build-isolation SOURCE\n"
            "SOURCE is fusewise's folder, sdist or git URL. For uv projects, see docs/install.md."
        )


def default_architectures(nvcc: Path) -> str:
    known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    return ";".join(
        name
        for name in DEFAULT_ARCHITECTURES
        if "sm_" + name.removesuffix("+PTX").replace(".", "") in known
    )


def wants_cuda() -> bool:
    import torch
    from torch.utils.cpp_extension import CUDA_HOME

    choice = os.environ.get("FUSEWISE_CUDA", "")
    if choice not in ("", "0", "1"):
        raise SystemExit(f"fusewise: FUSEWISE_CUDA is {choice!r}, but must be 0 or 1")
    if choice == "0":
        obstacle = "FUSEWISE_CUDA is 0"
    elif torch.version.cuda is None:
        obstacle = f"torch {torch.__version__} has no CUDA"
    elif CUDA_HOME is None or not Path(CUDA_HOME, "bin", "nvcc").exists():
        obstacle = "no CUDA toolkit was found (put nvcc on PATH, or set CUDA_HOME)"
    else:
        if not os.environ.get("TORCH_CUDA_ARCH_LIST") and torch.cuda.device_count() == 0:
            os.environ["TORCH_CUDA_ARCH_LIST"] = default_architectures(
                Path(CUDA_HOME, "bin", "nvcc")
            )
        return True
    if choice == "1":
        raise SystemExit(f"fusewise: FUSEWISE_CUDA is 1, but {obstacle}")
    print(f"fusewise: building for the CPU only, because {obstacle}", file=sys.stderr)
    return False


def find_cutlass() -> importlib.metadata.Distribution | None:
    """CUTLASS, if this build with CUDA has a use for it."""
    from torch.utils.cpp_extension import _get_cuda_arch_flags

    if not any("code=sm_90" in flag for flag in _get_cuda_arch_flags()):
        return None
    found = next(iter(importlib.metadata.distributions(name="nvidia-cutlass")), None)
    if found is None:
        print(
            "fusewise: gated_mlp will be slower on sm_90, because nvidia-cutlass is not installed. "
            "See docs/install.md.",
            file=sys.stderr,
        )
    return found


def sources(*patterns: str) -> list[str]:
    paths = (path for pattern in patterns for path in (ROOT / "csrc").rglob(pattern))
    return sorted(path.relative_to(ROOT).as_posix() for path in paths)


def unified(separate: list[str], build_folder: Path) -> list[str]:
    """The sources, with those of each unity build replaced by one file that includes them."""
    units = []
    for name, folders in UNITY_BUILDS.items():
        unit = build_folder / name
        prefixes = tuple(f"csrc/{folder}/" for folder in folders)
        members = [s for s in separate if s.startswith(prefixes) and s.endswith(unit.suffix)]
        if not members:
            continue
        separate = [s for s in separate if s not in members]
        text = "".join(f'#include "{member.removeprefix("csrc/")}"\n' for member in members)
        # ninja would compile it again after every write.
        if not unit.exists() or unit.read_text() != text:
            build_folder.mkdir(parents=True, exist_ok=True)
            unit.write_text(text)
        units.append(unit.relative_to(ROOT).as_posix())
    return units + separate


def extension(cuda: bool) -> Extension:
    from torch.utils import cpp_extension

    # No implicit FMA on either device: every path through a formula must round alike.
    cxx = ["-std=c++20", "-O2", "-g0", "-ffp-contract=off", "-fno-math-errno"]
    cxx += ["-fvisibility=hidden", "-Wall", "-Wextra"]
    cxx += [f"-isystem{folder}" for folder in cpp_extension.include_paths()]
    nvcc = ["-std=c++20", "-O2", "--fmad=false", "-Xcompiler=-fvisibility=hidden,-Wall"]
    nvcc += ["-Xfatbin=-compress-all"]
    if os.environ.get("FUSEWISE_WERROR") == "1":
        cxx.append("-Werror")
        nvcc.append("--Werror=all-warnings")
    link = []
    if os.environ.get("FUSEWISE_SANITIZE") == "1":
        link = ["-fsanitize=address,undefined", "-fno-sanitize=vptr", "-fno-sanitize-recover=all"]
        cxx += [*link, "-O1", "-g1"]

    macros: list[tuple[str, str | None]] = [("FUSEWISE_WITH_CUDA", None)] if cuda else []
    left_out = [] if cuda else ["csrc/cuda/"]
    if cuda and (cutlass := find_cutlass()):
        macros.append(("FUSEWISE_CUTLASS", cutlass.version))
        nvcc += ["-isystem", str(cutlass.locate_file("cutlass_library/source/include"))]
    else:
        left_out.append(GEMM_FOLDER)

    make = cpp_extension.CUDAExtension if cuda else cpp_extension.CppExtension
    made: Extension = make(
        "fusewise._C",
        [s for s in sources("*.cpp", "*.cu") if not s.startswith(tuple(left_out))],
        depends=sources("*.h", "*.cuh"),
        include_dirs=[str(ROOT / "csrc")],
        define_macros=macros,
        extra_compile_args={"cxx": cxx, "nvcc": nvcc},
        extra_link_args=link,
    )
    return made


def build_arguments() -> dict[str, Any]:
    import torch
    from torch.utils.cpp_extension import BuildExtension, _get_cuda_arch_flags

    class Build(BuildExtension):
        def finalize_options(self) -> None:
            super().finalize_options()
            # Kept between installs. ninja knows what is stale, also when torch or a flag changed.
            key = f"{sys.implementation.cache_tag}-torch{torch.__version__}"
            self.build_temp = str(ROOT / "build" / key)
            self.force = True

        def build_extension(self, ext: Extension) -> None:
            ext = copy.copy(ext)
            if gemms := [s for s in ext.sources if s.startswith(GEMM_FOLDER)]:
                ext.sources = [s for s in ext.sources if s not in gemms]
                ext.extra_objects = self.compile_gemms(ext, gemms)
            if any(source.endswith(".cu") for source in ext.sources):
                # torch adds no targets itself if a flag has "arch" in it, as a folder's name may.
                flags: Any = ext.extra_compile_args
                nvcc = [*flags["nvcc"], *_get_cuda_arch_flags()]
                ext.extra_compile_args = flags | {"nvcc": nvcc}
            if os.environ.get("FUSEWISE_UNITY") != "0":
                ext.sources = unified(ext.sources, ROOT / "build" / "unity")
            super().build_extension(ext)

        def compile_gemms(self, ext: Any, gemms: list[str]) -> list[str]:
            flags = {"cxx": [], "nvcc": ext.extra_compile_args["nvcc"] + GEMM_FLAGS}
            folder = f"{self.build_temp}-sm_90a"
            return self.compiler.compile(
                gemms, folder, include_dirs=ext.include_dirs, extra_postargs=flags
            )

        def run(self) -> None:
            super().run()
            # The loader compares versions first: against another torch, loading may crash.
            library = Path(self.get_ext_fullpath("fusewise._C"))
            record = json.dumps({"torch": torch.__version__})
            library.with_name("_built_with.json").write_text(record)

    # A compiler takes up to 1 GB, and ninja would start two more of them than there are cores.
    os.environ.setdefault("MAX_JOBS", str(min(os.cpu_count() or 1, 16)))
    return {"ext_modules": [extension(wants_cuda())], "cmdclass": {"build_ext": Build}}


def requirements(torch: str) -> list[str]:
    return [torch, "typing_extensions>=4.1"]


if "sdist" in sys.argv:
    setup(install_requires=requirements(OLDEST_TORCH))
elif find_torch():
    built_for = f"torch=={importlib.metadata.version('torch')}"
    setup(install_requires=requirements(built_for), **build_arguments())
else:
    refuse_isolated_uv()
    # pip installs it into the build environment, and then runs this file again.
    setup(install_requires=requirements(OLDEST_TORCH), setup_requires=[OLDEST_TORCH, "numpy"])
