"""What a TOSA 1.0 back end needs in order to run a module, and what in the module it could not run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tosakit.compiler.formats import profiles
from tosakit.compiler.tosa import Block, Op, Origin, Tensor
from tosakit.compiler.tosa.core import shapes, types
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.ops.checks import is_check
from tosakit.compiler.tosa.ops.control import captured_by

SPECIFICATION = "1.0"
LEVEL = "8K"

_MAX_RANK, _MAX_KERNEL, _MAX_STRIDE, _MAX_SCALE, _MAX_NESTING, _MAX_LIST = 6, 8192, 8192, 256, 6, 64
_MAX_BYTES = 2**31 - 1
_UNTYPED = {"func.return", "tosa.yield", "tosa.const_shape"}


@dataclass(frozen=True)
class Violation:
    """`count` TOSA ops of one kind, made for one source op, that are outside the specification for one reason."""

    origin: Origin
    op: str
    reason: str
    count: int


@dataclass(frozen=True)
class Conformance:
    """With no `profiles`, either one will do."""

    profiles: list[str]
    extensions: list[str]
    violations: list[Violation]


def check(module: Module) -> Conformance:
    needs: set[str] = set()
    found: list[tuple[Op, str]] = []
    for function in module.functions:
        for op, depth in _walk(function, 0):
            needs.update(_needs(op))
            if reason := next(_reasons(op, depth), None):
                found.append((op, reason))
    flagged = {op for op, _ in found}
    counts = Counter(
        (op.origin, op.name, reason)
        for op, reason in found
        if op.name != "tosa.const" or flagged.isdisjoint(op.result.users)  # its user already says why
    )
    extensions = sorted(need for need in needs if need.startswith("EXT-"))
    needs.update(profiles.BASE_PROFILE[name] for name in extensions if name in profiles.BASE_PROFILE)
    required = [name for name in (profiles.INT, profiles.FP) if name in needs]
    return Conformance(required, extensions, [Violation(*key, count) for key, count in counts.items()])


def faults(op: Op) -> Iterator[str]:
    """Why this op is outside the specification, wherever it stands."""
    return _reasons(op, 0)


def _walk(block: Block, depth: int) -> Iterator[tuple[Op, int]]:
    for op in block.ops:
        yield op, depth
        for region in op.regions:
            yield from _walk(region, depth + 1)


def _short_name(op: Op) -> str:
    return op.name.removeprefix("tosa.")


def _mode(op: Op) -> tuple[str, str]:
    tensors = [*op.operands, *op.results]
    source = tensors[1] if op.name == "tosa.select" else tensors[0]
    return types.element_name(source.dtype), types.element_name(tensors[-1].dtype)


def _needs(op: Op) -> Iterator[str]:
    name = _short_name(op)
    if op.regions:
        yield profiles.CONTROLFLOW
    if name in profiles.MODES and (need := profiles.MODES[name].get(_mode(op))):
        yield need
    if name.startswith("variable"):
        yield from (profiles.VARIABLE, profiles.FP if _mode(op)[0][0] == "f" else profiles.INT)
    if name == "rescale" and op.attrs["rounding_mode"] != "SINGLE_ROUND":
        yield profiles.DOUBLEROUND if op.attrs["rounding_mode"] == "DOUBLE_ROUND" else profiles.INEXACTROUND
    first = profiles.FIRST_CONSTANT_OPERAND.get(name)
    if first is not None and any(x.constant is None for x in op.operands[first:]):
        yield profiles.DYNAMIC


def _reasons(op: Op, depth: int) -> Iterator[str]:
    name = _short_name(op)
    if op.name in _UNTYPED or is_check(op):  # a .tosa holds a check as an identity
        return
    if name == "custom":
        yield f"{op.attrs['operator_name']!r} is a custom op, which only its own back end runs"
    elif name in profiles.MODES:
        yield from _type_faults(op, name)
    elif not op.regions:
        yield f"TOSA {SPECIFICATION} has no such op"
    elif wide := {types.element_name(x.dtype) for x in (*op.operands, *op.results)} & {"i64", "f64"}:
        yield f"no profile has it on {min(wide)}"
    elif captured_by(op):
        yield "its regions use a tensor from outside"
    yield from _level_faults(op, name, depth)
    if name == "rescale":
        yield from _rescale_faults(op)
    if name == "resize":
        yield from _resize_faults(op)
    if name == "scatter" and (rows := op.operands[1].constant) is not None and not np.diff(np.sort(rows)).all():
        yield "it writes one position twice"


def _type_faults(op: Op, name: str) -> Iterator[str]:
    source, result = _mode(op)
    if (source, result) not in profiles.MODES[name]:
        yield f"no profile has it {f'on {source}' if source == result else f'from {source} to {result}'}"
    elif "conv" in name and source[0] == "i" and op.operands[1].dtype != np.int8:
        yield f"no profile has it with weights of {types.element_name(op.operands[1].dtype)}"
    elif name in ("gather", "scatter") and op.operands[1].dtype != np.int32:
        yield f"no profile has it with indices of {types.element_name(op.operands[1].dtype)}"


def _level_faults(op: Op, name: str, depth: int) -> Iterator[str]:
    attrs = {} if name == "const" else op.attrs
    tensors: list[Tensor] = [*op.operands, *op.results]
    kernel = attrs.get("kernel", ())
    if "conv" in name:
        taps = shapes.kernel_of(op.operands[1], name == "depthwise_conv2d")
        kernel = np.multiply(taps, attrs.get("dilation", 1)).tolist()
    elif "fft" in name:
        kernel = op.operands[0].shape[1:]
    scales = op.operands[1].numpy().reshape(2, 2).tolist() if name == "resize" else []
    for quantity, values, limit in (
        ("rank", [x.rank for x in tensors], _MAX_RANK),
        ("size in bytes", [x.size * x.dtype.itemsize for x in tensors], _MAX_BYTES),
        ("kernel", kernel, _MAX_KERNEL),
        ("padding", attrs.get("pad", attrs.get("out_pad", ())), _MAX_KERNEL),
        ("stride", attrs.get("stride", ()), _MAX_STRIDE),
        ("scale", [up // down for up, down in scales], _MAX_SCALE),
        ("number of tensors", [len(op.operands), len(op.results)], _MAX_LIST),
        ("nesting", [depth + 1] if op.regions else [], _MAX_NESTING),
    ):
        if (value := max(values, default=0)) > limit:
            yield f"its {quantity} is {value}, and level {LEVEL} allows {limit}"


def _rescale_faults(op: Op) -> Iterator[str]:
    attrs, (source, result) = op.attrs, _mode(op)
    if attrs["scale32"] and source == "i48":
        yield "an i48 input takes a 16-bit multiplier"
    if not attrs["scale32"] and attrs["rounding_mode"] == "DOUBLE_ROUND":
        yield "double rounding takes a 32-bit multiplier"
    if attrs["input_unsigned"] and attrs["output_unsigned"]:
        yield "only one side may be unsigned"
    if (attrs["input_unsigned"] or attrs["output_unsigned"]) and not {source, result} <= {"i8", "i16"}:
        yield f"it cannot be unsigned from {source} to {result}"


def _resize_faults(op: Op) -> Iterator[str]:
    scales, offsets, borders = (x.numpy().tolist() for x in op.operands[1:])
    if max(*op.operands[0].shape[1:3], *op.result.shape[1:3]) >= 16384:
        yield "its images must be smaller than 16384 pixels each way"
    for up, down, offset, border in zip(scales[::2], scales[1::2], offsets, borders, strict=True):
        if up > 2048 or down >= 16 * up:
            yield f"its scale of {up}/{down} needs a numerator up to 2048, and must be above 1/16"
        if not -up <= offset < 16 * up or not -16 * up <= border < up:
            yield f"its offset of {offset} or its border of {border} is out of range for a scale of {up}/{down}"


def first_of(violations: Sequence[Violation], target: str) -> str:
    count, first = sum(violation.count for violation in violations), violations[0]
    ops = "op is" if count == 1 else "ops are"
    return f"{count} {ops} outside {target}, such as {first.op} of {first.origin}, as {first.reason}"
