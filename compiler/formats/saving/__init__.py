"""Writing a module to a file. It needs only MLIR, whereas reading one builds a module anew."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

from iree.compiler import ir

from tosakit.compiler.formats import conformance
from tosakit.compiler.formats.saving import bytecode, flatbuffer, stamp
from tosakit.compiler.lowerings import fourier
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.rewriting import Pattern, rewrite_all
from tosakit.runtime.abi.signature import Signature
from tosakit.runtime.base.errors import Error, FileError, UsageError
from tosakit.runtime.base.files import atomic_write

SUFFIXES = (".mlir", ".mlirbc", ".tosa")


def write(copy: ir.Module, signatures: Sequence[Signature], path: str | os.PathLike[str], generic: bool) -> None:
    """The suffix decides the format. `copy` is changed on the way."""
    suffix = Path(path).suffix.lower()
    if suffix == ".tosa":  # for other tools, which do not know our own transform
        rewrite_all(Module(copy), [Pattern(fourier.as_products, ["tosakit.fft"])])
    outside = conformance.check(Module(copy)).violations if suffix == ".tosa" else []
    try:
        data = _serialize(copy, signatures, suffix, generic)
    except OSError as error:  # from the temporary files of Arm's tools
        raise FileError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from None
    except Error as error:
        raise type(error)(f"cannot write {os.fspath(path)}: {error}") from None
    with atomic_write(path) as file:
        file.write(data)
    if outside:  # another compiler may refuse it
        warnings.warn(f"{conformance.first_of(outside, 'TOSA 1.0')}; `tosakit check` lists them", stacklevel=3)


def _serialize(module: ir.Module, signatures: Sequence[Signature], suffix: str, generic: bool) -> bytes:
    if suffix not in SUFFIXES:
        raise UsageError(f"the name must end in {', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]}")
    if generic and suffix != ".mlir":
        raise UsageError("the generic form is a kind of text, so the name must end in .mlir")
    module.operation.attributes[stamp.ATTRIBUTE] = ir.StringAttr.get(stamp.current(), module.context)
    if suffix == ".mlir":
        return bytes(module.operation.get_asm(binary=True, enable_debug_info=True, print_generic_op_form=generic))
    return bytecode.write_stable(module) if suffix == ".mlirbc" else flatbuffer.serialize(module, signatures)
