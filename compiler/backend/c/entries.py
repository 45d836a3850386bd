"""The functions that the header declares, in LLVM IR. They run on any CPU, so that `init` can refuse one."""

from __future__ import annotations

from contextlib import nullcontext

from tosakit.compiler.backend.c import interface as codes
from tosakit.compiler.backend.c.interface import Interface
from tosakit.compiler.backend.c.threads import Helpers
from tosakit.compiler.cpu import LoweredModule
from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.frame import CACHE_LINE
from tosakit.compiler.cpu.codegen.value import BOOL, I8, I32, I64, Index, Pointer, Value
from tosakit.compiler.cpu.layout import thread_pool
from tosakit.compiler.cpu.layout.launcher import run_to_the_end
from tosakit.runtime.abi import launch


class Entries:
    """`seal` is what `init` leaves in the memory's first word, by which a call knows it for this model's."""

    def __init__(self, interface: Interface, lowered: LoweredModule, seal: int) -> None:
        self._interface, self._lowered, self._seal = interface, lowered, seal
        self.run, self.serve, self.weights = (f"{interface.name}.{name}" for name in ("run", "serve", "weights"))
        self._helpers = (
            Helpers(interface.threads - 1, lowered.most_tasks, self.serve) if interface.threads > 1 else None
        )

    @property
    def public(self) -> list[str]:
        calls = [f"invoke{suffix}" for suffix in self._interface.suffixes]
        return [f"{self._interface.name}_{name}" for name in ("memory_bytes", "init", "shutdown", *calls)]

    def into_kernels(self) -> dict[str, Code]:
        """The ways into the kernels' object. C cannot spell their names, so no program's own can clash."""
        run, serve = Code(), Code()
        run.returns(run_to_the_end(Pointer(run, "%record", I64)))
        functions = {f"i64 @{self.run}(ptr %record)": run}
        if self._helpers:
            serve.call(thread_pool.SERVE, Pointer(serve, "%0", I8), Value(serve, "%1", I64), Value(serve, "%2", I64))
            functions[f"void @{self.serve}(ptr, i64, i64)"] = serve
        return functions

    def assembly(self) -> str:
        memory_bytes, init, shutdown, *calls = self.public
        size, stop = Code(), Code()
        size.returns(size.index(self._interface.memory_bytes))
        functions = {
            f"i64 @{memory_bytes}()": size,
            f"i32 @{init}(ptr %memory)": self._init(),
            f"void @{shutdown}()": stop,
        }
        plans = {each.function.symbol: each for each in self._lowered.plan.functions}
        for symbol, signature in zip(calls, self._interface.signatures, strict=True):
            [whole] = plans[signature.function].launches
            tensors = [f"%tensor{i}" for i in range(len(signature.inputs) + len(signature.outputs))]
            parameters = ", ".join(f"ptr {name}" for name in ("%memory", *tensors))
            functions[f"i32 @{symbol}({parameters})"] = self._invoke(
                self._lowered.starts[whole], tensors, whole.workers
            )
        lines = [f"@{self.weights} = external hidden constant i8"]
        if self._helpers:
            self._helpers.stop(stop)
            functions |= self._helpers.functions()
            lines += self._helpers.variables()
        lines += sorted(set().union(*(code.declarations for code in functions.values())))
        return "\n".join([*lines, *(f"define {head} #0 {code}" for head, code in functions.items())])

    def _init(self) -> Code:
        code = Code()
        memory, status = Pointer(code, "%memory", I64), code.variable(code.constant(codes.BAD_MEMORY, I32))
        with code.when(_is_usable(memory)):
            status.store(code.constant(codes.LACKS_FEATURE, I32))
            memory.store(code.constant(0, I64, launch.HEADER_BYTES // 8))
            with code.when(self._lowered.plan.options.target.has_features(code)):
                status.store(self._run(memory, self._lowered.setup, [], 0))
                memory.store(code.index(self._seal))
        code.returns(status.load())
        return code

    def _invoke(self, start: int, tensors: list[str], workers: int) -> Code:
        code = Code()
        memory, status = Pointer(code, "%memory", I64), code.variable(code.constant(codes.BAD_MEMORY, I32))
        with code.when(_is_usable(memory)):
            word = memory.load()
            status.store(word.equals(~self._seal).select(code.constant(codes.NEEDS_RESET, I32), codes.NOT_INITIALISED))
            helpers = self._helpers.awake(code) if self._helpers and workers > 1 else nullcontext(0)
            with code.when(word.equals(self._seal)), helpers as mailbox:
                if self._interface.stateful:  # a call that fails, or never returns, leaves the state half written
                    memory.store(code.index(~self._seal))
                status.store(self._run(memory, start, tensors, mailbox))
                with code.when(status.load().equals(0)):
                    memory.store(code.index(self._seal))
        code.returns(status.load())
        return code

    def _run(self, memory: Pointer, start: int, tensors: list[str], mailbox: Index) -> Value:
        code = memory.code
        addresses = {launch.WEIGHTS: f"@{self.weights}", launch.MEMORY: memory.base}
        addresses |= dict(enumerate(tensors, launch.FIRST_TENSOR))
        words: dict[int, Index] = {launch.POSITION: start, launch.MAILBOX: mailbox, launch.TICKS: 0}
        words |= {word: code.address(Pointer(code, name, I8)) for word, name in addresses.items()}
        record = code.stack(I64, launch.FIRST_TENSOR + len(tensors))
        for word, value in words.items():
            (record + word).store(code.index(value))
        status = code.external(self.run, record, returns=I64)
        return (status < 0).select(codes.FIRST_FAILURE - 1 - status, 0).convert(I32)


def _is_usable(memory: Pointer) -> Value:
    address = memory.code.address(memory)
    return address.convert(BOOL) & (address % CACHE_LINE).equals(0)
