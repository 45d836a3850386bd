"""From a TOSA module to a static library."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import BinaryIO

from tosakit.compiler import cpu
from tosakit.compiler.backend.c.archive import Member, write_archive
from tosakit.compiler.backend.c.interface import Interface, check_name
from tosakit.compiler.backend.c.objects import Objects, compile_objects
from tosakit.compiler.backend.options import BuildOptions
from tosakit.compiler.backend.planning import Dump
from tosakit.compiler.tosa.core.module import Module
from tosakit.runtime.abi.signature import Signature
from tosakit.runtime.base import host
from tosakit.runtime.base.errors import UnsupportedError, UsageError


@dataclass(frozen=True)
class StaticLibrary:
    objects: Objects

    @property
    def interface(self) -> Interface:
        return self.objects.interface

    @property
    def members(self) -> list[Member]:
        code, room = self.objects.code, self.objects.room
        members = [Member.of(f"code{i}.o", each.symbols, each.contents) for i, each in enumerate(code)]
        return [*members, Member("weights.o", room.symbols, len(room.contents), self.objects.write_weights)]

    def write(self, file: BinaryIO) -> None:
        write_archive(file, self.members, self.objects.lowered.plan.options.target.object_format)


def compile_library(
    module: Module, name: str, options: BuildOptions, dump: Dump | None = None, callbacks: Sequence[Signature] = ()
) -> StaticLibrary:
    check_options(name, options)
    objects = compile_objects(module, name, options, dump, callbacks)
    if objects.footprint:
        objects.footprint.require_within(options.ram, options.flash)
    return StaticLibrary(objects)


def check_options(name: str, options: BuildOptions) -> None:
    check_name(name)
    if not options.uses_our_kernels:
        raise UsageError("a C library holds tosakit's own CPU kernels; leave out --backend, and choose a CPU's target")
    if options.target == "host" and sys.platform != "linux":  # its objects would be Linux's
        named = ", ".join(name for name in cpu.TARGETS if name.startswith(("macos", "windows")))
        raise UsageError(f"off Linux, a C library needs a --target that names its system: {named}")
    architecture = cpu.target_for(options.target).architecture
    if architecture == "x86_64" != host.architecture():
        raise UnsupportedError(f"a C library for {architecture} cannot be made on {host.architecture()}; emit a .vmfb")
