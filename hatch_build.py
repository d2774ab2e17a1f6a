"""Compiles the kernels for a wheel or an editable install, with the Clang in the `ziglang` package.

`KERNEL_TARGET` names another system than this one. As a script, this compiles into a folder, with more flags.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.tags import platform_tags

ZIGLANG = "ziglang>=0.17.1,<0.18"  # Its releases are not compatible with each other.
ROOT = Path(__file__).resolve().parent
PACKAGE = ROOT / "roberta_kernels"
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
_CACHE = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)


OPTIONS = ("VNNI", "BF16", "WINOGRAD", "AMX")


class Build(NamedTuple):
    header: str
    instructions: str  # As zig's `-mcpu` spells them.
    has: str = ""  # Those of the `OPTIONS` that are on.


# Without `fast_dpwssd`, Clang would split VNNI's one instruction for 16 bits into two.
_AVX2 = "x86_64_v3+fast_dpwssd"
_AVX512 = f"{_AVX2}+avx512f+avx512bw+avx512dq+avx512vl"
_BF16 = f"{_AVX512}+avx512vnni+avx512bf16"
X86 = {
    "avx2": Build("isa_avx2.h", _AVX2),
    "avx2_vnni": Build("isa_avx2.h", f"{_AVX2}+avxvnni", "VNNI"),
    "avx512": Build("isa_avx512.h", _AVX512),
    "avx512_vnni": Build("isa_avx512.h", f"{_AVX512}+avx512vnni", "VNNI"),
    "avx512_bf16": Build("isa_avx512.h", _BF16, "VNNI BF16"),
    "avx512_winograd": Build("isa_avx512.h", _BF16, "VNNI BF16 WINOGRAD"),
    "avx512_amx": Build("isa_avx512.h", f"{_BF16}+amx_tile+amx_int8+amx_bf16", "VNNI BF16 AMX"),
}
ARM = {"neon": Build("isa_neon.h", "generic+v8_2a+dotprod", "VNNI")}


class Target(NamedTuple):
    triple: str
    suffix: str
    builds: dict[str, Build]


# By the tag of their wheel. Any other system gets a wheel without kernels, and runs on torch.
TARGETS = {
    "manylinux_2_17_x86_64": Target("x86_64-linux-gnu.2.17", ".so", X86),
    "manylinux_2_17_aarch64": Target("aarch64-linux-gnu.2.17", ".so", ARM),
    "musllinux_1_2_x86_64": Target("x86_64-linux-musl", ".so", X86),
    "musllinux_1_2_aarch64": Target("aarch64-linux-musl", ".so", ARM),
    "win_amd64": Target("x86_64-windows-gnu", ".dll", X86),
    "macosx_11_0_arm64": Target("aarch64-macos.11.0", ".dylib", ARM),
}
FLAGS = [
    *("-std=c++17", "-O2", "-g0", "-fPIC", "-fvisibility=hidden"),
    *("-fno-math-errno", "-ffp-contract=fast", "-fomit-frame-pointer", "-fno-stack-protector", "-fno-strict-aliasing"),
    # system.h says why the C++ library is not linked.
    *("-fno-exceptions", "-fno-rtti", "-D_LIBCPP_VERBOSE_ABORT(...)=__builtin_abort()"),
]


class KernelsHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return [ZIGLANG] if target_tag() else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if Path(self.root).resolve() != ROOT:  # The light install's folder holds none of the files.
            build_data["force_include"] |= _python_files()
        if not (tag := target_tag()):
            return
        build_data.update(pure_python=False, tag=f"py3-none-{tag}")
        self.scratch = tempfile.TemporaryDirectory()
        compile_kernels(TARGETS[tag], compiled := Path(self.scratch.name))
        if version == "editable":
            # A process that has the old ones loaded goes on with them, so they are not written over.
            shutil.rmtree(PACKAGE / "compiled", ignore_errors=True)
            shutil.copytree(compiled, PACKAGE / "compiled")
        else:
            build_data["force_include"][str(compiled)] = "roberta_kernels/compiled"


class LightMetadata(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        lines = (ROOT / "requirements-light.txt").read_text(encoding="utf-8").splitlines()
        full = {field: SETTINGS["project"][field] for field in metadata["dynamic"]}
        metadata.update(full, dependencies=[line for line in lines if not line.startswith("#")])


def _python_files() -> dict[str, str]:
    packages = SETTINGS["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    files = (file for name in packages for file in (ROOT / name).rglob("*") if file.suffix in (".py", ".typed"))
    return {str(file): file.relative_to(ROOT).as_posix() for file in files}


def target_tag() -> str | None:
    if not (asked := os.environ.get("KERNEL_TARGET")):
        return next((tag for tag in platform_tags() if tag in TARGETS), None)
    if asked not in TARGETS:
        raise SystemExit(f"error: KERNEL_TARGET is {asked!r}. Choose from: {', '.join(TARGETS)}.")
    return asked


def compile_kernels(target: Target, out: Path, more_flags: Sequence[str] = ()) -> None:
    """A library for each instruction set, so that no code for one can end up in another, and one that asks for it."""
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:

        def compiled(source: str, name: str, *flags: str) -> str:
            file = str(Path(scratch, f"{name}.o"))
            _zig("c++", target, *FLAGS, *flags, *more_flags, "-c", str(PACKAGE / "src" / source), "-o", file)
            return file

        def link(name: str, *objects: str) -> None:
            library = str(Path(scratch, name + target.suffix))  # Windows gets more files beside it.
            _zig("cc", target, "-O2", "-shared", "-s", *objects, "-o", library)
            shutil.copy(library, out)

        def processor() -> None:
            link("processor", compiled("processor.cpp", "processor"))

        def kernels(name: str, build: Build) -> None:
            macros = [f'-DISA_HEADER="{build.header}"', *(f"-DHAS_{x}={int(x in build.has)}" for x in OPTIONS)]
            own = compiled("module.cpp", name, f"-mcpu={build.instructions}", *macros)
            link(name, own, *(each.result() for each in shared))

        shared = [pool.submit(compiled, f"{name}.cpp", name) for name in ("memory", "threads")]
        for job in [pool.submit(processor), *(pool.submit(kernels, *each) for each in target.builds.items())]:
            job.result()


def _zig(tool: str, target: Target, *arguments: str) -> None:
    command = [sys.executable, "-m", "ziglang", tool, "-target", target.triple, *arguments]
    # zig would otherwise keep its cache in the home folder, which a container or a server's account may not have.
    cache = os.environ.get("ZIG_GLOBAL_CACHE_DIR") or _CACHE.name
    environment = os.environ | {"ZIG_GLOBAL_CACHE_DIR": cache, "ZIG_LOCAL_CACHE_DIR": cache}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    if done.returncode:
        cause = done.stderr.strip()[-3000:] or f"It stopped with code {done.returncode}. If it was killed, free memory."
        raise SystemExit(f"error: The kernels could not be compiled.\n{shlex.join(command)}\n{cause}")


if __name__ == "__main__":
    folder, *flags = sys.argv[1:]
    Path(folder).mkdir(parents=True, exist_ok=True)
    compile_kernels(TARGETS[target_tag() or "manylinux_2_17_x86_64"], Path(folder), flags)
