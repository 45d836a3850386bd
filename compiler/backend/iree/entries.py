"""The functions through which IREE's dispatches enter a lowered module, in LLVM IR. Each takes a record."""

from __future__ import annotations

from tosakit.compiler.cpu import LoweredModule
from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.value import BOOL, I8, I32, I64, Pointer, Value
from tosakit.compiler.cpu.layout import atomics, thread_pool
from tosakit.compiler.cpu.layout.launcher import RUN, run_to_the_end
from tosakit.runtime.abi import launch, mailbox

ENTER, ENTER_TOGETHER, SET_UP, BIND, COPY = (
    f"tosakit_{name}" for name in ("enter", "enter_together", "set_up", "bind", "copy")
)
_RUN_WIN64, _SERVE_WIN64 = "tosakit_run_win64", "tosakit_serve_win64"


def functions(lowered: LoweredModule) -> dict[str, Code]:
    """Bodies by their heads."""
    bodies = {ENTER: _enter(), SET_UP: _set_up(lowered), BIND: _bind(lowered)}
    if lowered.plan.workers > 1:
        bodies[ENTER_TOGETHER] = _enter_together(lowered.plan.workers)
    heads = {f"void @{symbol}(ptr %record)": code for symbol, code in bodies.items()}
    if has_win64(lowered):
        heads |= _win64_entries(lowered)
    return heads | {f"void @{COPY}(i64 %target, i64 %source, i64 %bytes)": _copy()}


def has_win64(lowered: LoweredModule) -> bool:
    return lowered.plan.options.target.architecture == "x86_64"


def _win64_entries(lowered: LoweredModule) -> dict[str, Code]:
    """IREE's modules follow System V on every system, and Python on Windows calls them directly."""
    run, serve = Code(), Code()
    run.returns(run.call(RUN, Pointer(run, "%record", I64), returns=I64))
    if lowered.plan.workers > 1:
        box = serve.pointer(Value(serve, "%box", I64), I64)
        serve.call(thread_pool.SERVE, box, Value(serve, "%worker", I64), Value(serve, "%epoch", I64))
    return {
        f"win64cc i64 @{_RUN_WIN64}(ptr %record)": run,
        f"win64cc void @{_SERVE_WIN64}(i64 %box, i64 %worker, i64 %epoch)": serve,
    }


def _begin() -> tuple[Code, Pointer, Pointer]:
    code = Code()
    record = Pointer(code, "%record", I64)
    return code, record, code.pointer((record + launch.MEMORY).load(), I64)


def _lead(record: Pointer, header: Pointer, box: Value) -> None:
    code = record.code
    (record + launch.MAILBOX).store(box)
    (record + launch.TICKS).store((header + launch.SHARED_TICKS).load())
    status, wanted = run_to_the_end(record), (record + launch.STATUS).load()
    with code.when(wanted.convert(BOOL)):
        code.pointer(wanted, I32).store(status.convert(I32))


def _enter() -> Code:
    code, record, header = _begin()
    _lead(record, header, code.index(0))
    return code


def _enter_together(workers: int) -> Code:
    """The first workgroup to arrive leads. The others help it, unless they come after it has finished.

    Python runs the workgroups one after another, and puts the mailbox of its own helpers in the header.
    """
    code, record, header = _begin()
    own = (header.cast(I8) + launch.HEADER_BYTES).cast(I64)
    arrival = atomics.update(header + launch.ARRIVALS, "add", 1)
    epoch, worker = arrival // workers, arrival % workers
    with code.when(worker > 0):
        code.call(thread_pool.SERVE, own, worker, epoch)
    with code.when(worker.equals(0)):
        shared = (header + launch.SHARED_MAILBOX).load()
        atomics.release(own + mailbox.CALLING, 1)
        _lead(record, header, shared.convert(BOOL).select(shared, code.address(own)))
        atomics.release(own + mailbox.EPOCH, epoch + 1)
    return code


def _set_up(lowered: LoweredModule) -> Code:
    code, record, header = _begin()
    for word in code.loop(0, lowered.header_bytes // 8):
        (header + word).store(code.index(0))
    _lead(record, header, code.index(0))
    return code


def _bind(lowered: LoweredModule) -> Code:
    code, record, _ = _begin()
    run, serve = (
        code.address(Pointer(code, f"@{symbol}", I8))
        for symbol in (RUN, thread_pool.SERVE if lowered.plan.workers > 1 else RUN)
    )
    result = code.pointer((record + launch.FIRST_TENSOR).load(), I64)
    addresses = [run, serve, (record + launch.WEIGHTS).load(), (record + launch.MEMORY).load()]
    if has_win64(lowered):
        addresses += [code.address(Pointer(code, f"@{symbol}", I8)) for symbol in (_RUN_WIN64, _SERVE_WIN64)]
    for position, address in enumerate(addresses):
        (result + position).store(address)
    return code


def _copy() -> Code:
    code = Code()
    target, source = (code.pointer(Value(code, name, I64), I8) for name in ("%target", "%source"))
    size = Value(code, "%bytes", I64)
    whole = size - size % 32
    for start in code.loop(0, whole, 32):
        (target + start).store((source + start).load(32))
    for start in code.loop(whole, size):
        (target + start).store((source + start).load())
    return code
