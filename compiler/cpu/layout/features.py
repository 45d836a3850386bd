"""Goes once the emitters ask the `Target`."""

from collections.abc import Collection

from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.target import Target
from tosakit.compiler.cpu.codegen.value import Value
from tosakit.compiler.cpu.targets import aarch64, x86


def usable(target: Target) -> tuple[str, ...]:
    return target.checked_features


def are_present(code: Code, features: Collection[str]) -> Value:
    record = aarch64.record if {"dotprod", "i8mm"} & set(features) else x86.record
    return record("", "", frozenset(features)).has_features(code)
