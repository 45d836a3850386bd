"""The functions that the header declares, in LLVM IR. They run on any CPU, so that `init` can refuse one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext

from tosakit.compiler.backend.c import interface as codes
from tosakit.compiler.backend.c.instance import Instance
from tosakit.compiler.backend.c.interface import Interface
from tosakit.compiler.backend.c.threads import Helpers
from tosakit.compiler.backend.planning import harmless_failures
from tosakit.compiler.cpu import LoweredModule
from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.value import BOOL, I8, I32, I64, Index, Pointer, Value
from tosakit.compiler.cpu.layout import thread_pool
from tosakit.compiler.cpu.layout.launcher import run_to_the_end
from tosakit.runtime.abi import launch
from tosakit.runtime.abi.signature import Signature


class Entries:
    """`seal` is what `init` leaves in the memory's first word, by which a call knows it for this model's."""

    def __init__(self, interface: Interface, lowered: LoweredModule, seal: int) -> None:
        self._interface, self._lowered, self._seal = interface, lowered, seal
        self._target = lowered.plan.options.target
        self.run, self.serve, self.weights = (f"{interface.name}.{name}" for name in ("run", "serve", "weights"))
        helpers = interface.threads - 1
        self._helpers = Helpers(helpers, lowered.most_tasks, self.serve, self._target) if helpers else None

    @property
    def public(self) -> list[str]:
        calls = [f"invoke{suffix}" for suffix in self._interface.suffixes]
        return [f"{self._interface.name}_{name}" for name in ("memory_bytes", "init", "shutdown", *calls)]

    @property
    def callbacks(self) -> list[str]:
        return [codes.callback_symbol(self._interface.name, i) for i in range(len(self._interface.callbacks))]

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
        size, stop = self._target.new_code(), Code()
        size.returns(result := size.index(self._interface.memory_bytes))
        functions = {
            f"{result.type} @{memory_bytes}()": size,
            f"i32 @{init}(ptr %memory)": self._init(),
            f"void @{shutdown}()": stop,
        }
        for symbol, signature in zip(calls, self._interface.signatures, strict=True):
            functions[f"i32 @{symbol}({', '.join(_parameters(signature))})"] = self._invoke(signature)
        for symbol, callback in zip(self.callbacks, self._interface.callbacks, strict=True):
            code, parameters = Code(), _parameters(callback)
            pointers = (Pointer(code, each.removeprefix("ptr "), I8) for each in parameters)
            code.returns(code.external(f"{self._interface.name}_run_{callback.function}", *pointers, returns=I32))
            functions[f"hidden i32 @{symbol}({', '.join(parameters)})"] = code
        variables = [f"@{self.weights} = external hidden constant i8"]
        if self._helpers:
            self._helpers.stop(stop)
            functions |= self._helpers.functions()
            variables += self._helpers.variables()
        return module_text(functions, variables)

    def _init(self) -> Code:
        code = Code()
        instance = Instance(code, self._seal, self._interface.alignment)
        with instance.unless_failing(instance.is_placed, codes.BAD_MEMORY):
            instance.memory.store(code.constant(0, I64, launch.HEADER_BYTES // 8))
            with instance.unless_failing(self._target.has_features(code), codes.LACKS_FEATURE):
                instance.status.store(self._run(instance.memory, self._lowered.setup, [], 0))
                instance.mark(is_sound=True)
        code.returns(instance.status.load())
        return code

    def _invoke(self, signature: Signature) -> Code:
        code, lowered = Code(), self._lowered
        [whole] = next(each for each in lowered.plan.functions if each.function.symbol == signature.function).launches
        instance = Instance(code, self._seal, self._interface.alignment)
        lengths = [Value(code, f"%length{i}", I32) for i in range(len(signature.lengths))]
        sizes = [Pointer(code, f"%size{i}", I32) for i in range(len(signature.cuts))]
        tensors = [
            *(Pointer(code, f"%input{i}", I8) for i in range(len(signature.inputs))),
            *map(code.variable, lengths),
            *(Pointer(code, f"%output{i}", I8) for i in range(len(signature.outputs))),
            *(size.where(code.address(size).convert(BOOL), code.stack(I32)) for size in sizes),
        ]
        helpers = self._helpers.awake(code) if self._helpers and whole.workers > 1 else nullcontext(0)
        are_accepted = _are_accepted(code, signature, lengths)
        with instance.when_ready(), instance.unless_failing(are_accepted, codes.BAD_LENGTH), helpers as mailbox:
            if self._interface.stateful:  # a call that fails, or never returns, may leave the state half written
                instance.mark(is_sound=False)
            instance.status.store(status := self._run(instance.memory, lowered.starts[whole], tensors, mailbox))
            with code.when(self._leaves_state_whole(status)):
                instance.mark(is_sound=True)
        code.returns(instance.status.load())
        return code

    def _leaves_state_whole(self, status: Value) -> Value:
        is_whole = status.equals(0)
        for message in harmless_failures(self._lowered.plan) if self._interface.stateful else ():
            is_whole |= status.equals(codes.FIRST_FAILURE + self._interface.failures.index(message))
        return is_whole

    def _run(self, memory: Pointer, start: int, tensors: Sequence[Pointer], mailbox: Index) -> Value:
        code = memory.code
        addresses = {launch.WEIGHTS: Pointer(code, f"@{self.weights}", I8), launch.MEMORY: memory}
        addresses |= dict(enumerate(tensors, launch.FIRST_TENSOR))
        words: dict[int, Index] = {launch.POSITION: start, launch.MAILBOX: mailbox, launch.TICKS: 0}
        words |= {word: code.address(pointer) for word, pointer in addresses.items()}
        record = code.stack(I64, launch.FIRST_TENSOR + len(tensors))
        for word, value in words.items():
            (record + word).store(code.index(value))
        status = code.external(self.run, record, returns=I64)
        return (status < 0).select(codes.FIRST_FAILURE - 1 - status, 0).convert(I32)


def module_text(functions: Mapping[str, Code], variables: Iterable[str] = ()) -> str:
    """Of the bodies, by their heads."""
    declarations = sorted(set().union(*(code.declarations for code in functions.values())))
    return "\n".join([*variables, *declarations, *(f"define {head} #0 {code}" for head, code in functions.items())])


def _parameters(signature: Signature) -> list[str]:
    groups = {
        "ptr %input": signature.inputs,
        "i32 signext %length": signature.lengths,
        "ptr %output": signature.outputs,
        "ptr %size": signature.cuts,
    }
    return ["ptr %memory", *(f"{stem}{i}" for stem, group in groups.items() for i in range(len(group)))]


def _are_accepted(code: Code, signature: Signature, lengths: Sequence[Value]) -> Value:
    holds = code.constant(True, BOOL)
    for length, accepted in zip(lengths, map(signature.accepted, signature.lengths), strict=True):
        beyond = length - accepted.start
        holds &= beyond.within(accepted.stop - accepted.start) & (beyond % accepted.step).equals(0)
    return holds
