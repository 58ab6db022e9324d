"""The platforms that a library can be built for, and the tools that build it."""

import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from i2i.compiler.cpu.targets import AVX2, AVX512, NEON, Target
from i2i.errors import I2IError

# With blocks of 16 output columns, AVX2 and AVX-512 share their weights.
_X86_TARGETS = (AVX512, replace(AVX2, channel_alignment=16, register_tiles=((2, 6),)))


@dataclass(frozen=True)
class Platform:
    name: str
    instruction_sets: tuple[Target, ...]  # the widest vectors first
    llvm_triple: str
    zig_triple: str
    shared_name_format: str | None = "lib{}.so"
    link_command: str = "cc -shared -s -Wl,-soname,{},--version-script=exports.map -lpthread"
    # Zig does not ship these libraries, so the linker gets empty stubs.
    stub_libraries: tuple[str, ...] = ()

    def list_targets(self, precision: str) -> list[Target]:
        """Return those with the extension for `precision`, then the fp32 ones for other CPUs."""
        targets = [replace(target, triple=self.llvm_triple) for target in self.instruction_sets]
        reduced = [
            replace(target, extensions=(extension,))
            for target in targets
            for extension in target.extensions
            if extension[0] == precision
        ]
        if precision != "fp32" and not reduced:
            names = dict.fromkeys(name for target in targets for name in target.precisions)
            raise I2IError(
                f"{self.name} has no {precision} kernels", f"use --precision {', '.join(names)}"
            )
        return reduced + [replace(target, extensions=()) for target in targets]

    @property
    def is_host(self) -> bool:
        return self.name == _get_host_platform_name()

    @property
    def uses_zig(self) -> bool:
        return not self.is_host or sys.platform == "win32"

    def check_tools(self) -> None:
        if self.uses_zig and not find_spec("ziglang"):
            remedy = 'run pip install ".[cross]" in the i2i checkout'
            raise I2IError(f"building for {self.name} on this machine needs Zig", remedy)
        if not (self.uses_zig or (shutil.which("cc") and shutil.which("ar"))):
            raise I2IError("building a library needs cc and ar", "install gcc or clang")

    def run_tool(self, directory: Path, tool: str, *arguments: str) -> None:
        command = [sys.executable, "-m", "ziglang", tool] if self.uses_zig else [tool]
        command += ["-target", self.zig_triple] if self.uses_zig and tool == "cc" else []
        result = subprocess.run(
            [*command, *arguments], cwd=directory, capture_output=True, text=True
        )
        if result.returncode:
            message = (result.stderr.strip().splitlines() or ["no message"])[0]
            raise I2IError(f"{tool} failed ({message})", "check the compiler and the disk space")


def _get_host_platform_name() -> str:
    system = {"darwin": "macos", "win32": "windows"}.get(sys.platform, sys.platform)
    machine = platform.machine().lower()
    architecture = {"amd64": "x86_64", "aarch64": "arm64"}.get(machine, machine)
    return f"{system}-{architecture}"


_PLATFORMS = (
    Platform("linux-x86_64", _X86_TARGETS, "x86_64-unknown-linux-gnu", "x86_64-linux-gnu.2.27"),
    Platform("linux-arm64", (NEON,), "aarch64-unknown-linux-gnu", "aarch64-linux-gnu.2.27"),
    Platform(
        "android-arm64",
        (NEON,),
        "aarch64-unknown-linux-android",
        "aarch64-linux-none",
        link_command=(
            "ld.lld -shared -s -soname {} --version-script=exports.map -z max-page-size=16384"
        ),
        stub_libraries=("libc.so",),
    ),
    Platform(
        "macos-arm64",
        (NEON,),
        "arm64-apple-macosx11.0.0",
        "aarch64-macos",
        "lib{}.dylib",
        "cc -shared -Wl,-install_name,@rpath/{}",
    ),
    # An iOS app cannot load a bare shared library, and linking one would need Apple's SDK.
    Platform("ios-arm64", (NEON,), "arm64-apple-ios15.0.0", "aarch64-ios.15.0", None),
    Platform(
        "ios-simulator-arm64",
        (NEON,),
        "arm64-apple-ios15.0.0-simulator",
        "aarch64-ios.15.0-simulator",
        None,
    ),
    Platform(
        "windows-x86_64",
        _X86_TARGETS,
        "x86_64-w64-windows-gnu",
        "x86_64-windows-gnu",
        "{}.dll",
        "cc -shared -s",
    ),
)


def get_platform(name: str | None) -> Platform:
    """`name` is a value of --target, or None for the host."""
    name = name or _get_host_platform_name()
    for candidate in _PLATFORMS:
        if candidate.name == name:
            return candidate
    raise I2IError(f"the platform {name} is not supported", "choose another with --target")
