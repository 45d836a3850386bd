"""From a file's bytes to MLIR ops. MLIR can crash on damaged input, so it first sees every file in a child process."""

from __future__ import annotations

import re
import subprocess

from iree.compiler import ir
from iree.compiler.tools.binaries import find_tool

from tosakit.compiler.formats import bytecode, syntax
from tosakit.compiler.formats.saving.bytecode import STABLE_VERSION
from tosakit.compiler.tosa.core.attributes import unescape
from tosakit.compiler.tosa.core.module import Module, new_context
from tosakit.runtime.base.errors import FileError
from tosakit.runtime.base.files import decoded
from tosakit.runtime.base.versions import version_of

PARSED_FILE = "<stdin>"  # the file in the location of an op that brought no location of its own

_SPARE_SECONDS, _SLOWEST_BYTES_PER_SECOND = 60, 1e5
_STRING = re.compile(rb'(?P<value>= "[^"]*+"(?!\())|"[^"]*+"')  # an op's name also follows an equals sign
_DIAGNOSTIC = re.compile(rf"^(?:{PARSED_FILE}:(\d+):\d+|.*?): error: (.{{0,300}})", re.MULTILINE)


class _RejectedError(FileError):
    """MLIR refused its input, or crashed on it."""

    def __init__(self, done: subprocess.CompletedProcess[bytes]) -> None:
        self.crashed = done.returncode != 1
        found = _DIAGNOSTIC.search(done.stderr.decode(errors="replace"))
        line, cause = found.groups() if found and not self.crashed else (None, "MLIR cannot make sense of it")
        cause = cause.replace(f"{syntax.OPAQUE_DIALECT}.", "tosa.")
        super().__init__(f"line {line}: {cause}" if line and line != "0" else cause)


def parse_text(data: bytes) -> ir.Module:
    try:
        text = decoded(data, "surrogateescape")
    except UnicodeDecodeError:
        raise FileError("its UTF-16 text is damaged or cut short; save it again") from None
    if "\0" in text or not text.strip():
        raise FileError("it is neither MLIR text, MLIR bytecode nor a TOSA flatbuffer")
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    return _load(_through_mlir(syntax.to_generic(text).encode(errors="surrogateescape")))


def parse_bytecode(data: bytes) -> ir.Module:
    header = bytecode.Header.of(data)
    if header is None:
        raise FileError("its MLIR bytecode is cut short; copy or save it again")
    try:
        try:
            return _load(_through_mlir(data))
        except _RejectedError:
            if header.version > STABLE_VERSION:
                raise
            return _load(_through_mlir(bytecode.with_opaque_dialect(data)))
    except _RejectedError as error:
        raise FileError(
            f"it is version {header.version} bytecode from {header.producer!r}, which the MLIR in IREE "
            f"{version_of('iree-base-compiler')} rejects ({error}). Either it is damaged, or TOSA's bytecode has "
            "changed between the two. Have its producer write text instead (--text for tosa-converter-for-tflite, "
            "or that version's `mlir-opt model.mlirbc -o model.mlir`), which tosakit reads from any version"
        ) from None


def verify_safely(module: Module) -> None:
    """As `Module.verify`, for ops whose attributes may make the verifier divide by zero."""
    try:
        _through_mlir(module.bytecode(), keep=False)
    except _RejectedError as error:
        if not error.crashed:
            module.verify()  # for a message that names the layer
        raise


def _through_mlir(data: bytes, keep: bool = True) -> bytes:
    command = [find_tool("iree-opt"), "--allow-unregistered-dialect", "--mlir-disable-threading", "--emit-bytecode"]
    command.append("--mlir-print-op-on-diagnostic=false")
    output = subprocess.PIPE if keep else subprocess.DEVNULL
    seconds = _SPARE_SECONDS + len(data) / _SLOWEST_BYTES_PER_SECOND
    try:
        done = subprocess.run(command, input=data, stdout=output, stderr=subprocess.PIPE, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise FileError(f"MLIR has not got through it in {seconds:.0f} s, so it is probably damaged") from None
    if done.returncode:
        raise _RejectedError(done)
    return done.stdout or b""


def _load(checked: bytes) -> ir.Module:
    context = new_context()
    context.allow_unregistered_dialects = True
    try:
        module = ir.Module.parse(checked, context)
    except ir.MLIRError as error:
        raise FileError(next((item.message for item in error.error_diagnostics), "MLIR rejects it")) from None
    _require_utf8(module)
    return module


def _require_utf8(module: ir.Module) -> None:
    """The bindings end the process when they meet a name that is not UTF-8.

    An attribute's value is read as bytes, and may be binary, as a model's metadata is.
    """
    elided = {"large_elements_limit": 0, "large_resource_limit": 0}
    text = module.operation.get_asm(binary=True, enable_debug_info=True, print_generic_op_form=True, **elided)
    try:
        unescape(_STRING.sub(lambda string: b"" if string["value"] else string[0], text)).decode()
    except UnicodeDecodeError as error:
        place = error.object[max(error.start - 30, 0) : error.end + 30].decode(errors="replace")
        raise FileError(f"a name in it is not UTF-8, so it is damaged or in another encoding: {place!r}") from None
