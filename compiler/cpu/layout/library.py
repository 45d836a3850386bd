"""The functions of a module, as modules of LLVM IR that can be compiled apart."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from llvmlite import binding as llvm

from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.frame import Frame
from tosakit.compiler.cpu.codegen.target import Target
from tosakit.compiler.cpu.codegen.value import type_name
from tosakit.compiler.cpu.layout.launcher import Callee

_ATTRIBUTES = 'noinline nounwind "no-builtins"'  # or copy loops become calls to a slow memcpy
_BATCH_CHARACTERS = 100_000  # about a tenth of a second of LLVM's time


def definition(frame: Frame, attributes: str = _ATTRIBUTES) -> str:
    """A stage's function, from just after its name."""
    pointers = "".join(f"ptr noalias {pointer}, " for pointer in frame.parameters)
    index = type_name(frame.code.index_type, 1)
    return f"({pointers}{index} %first, {index} %stop) {attributes} {frame.code}"


class Library:
    """Each of `texts` goes to `compile` as soon as it is complete. Symbols start with `prefix`."""

    def __init__(self, target: Target, prefix: str = "", compile: Callable[[str], object] = len) -> None:
        self.callees: list[Callee] = []
        self.texts: list[str] = []
        self.symbols: list[list[str]] = []  # of each text, for other texts to call
        cpu = llvm.get_host_cpu_name() if target.cpu == "host" else target.cpu
        self._attributes = f'attributes #0 = {{{_ATTRIBUTES} "tune-cpu"="{cpu}"}}'
        self._prefix, self._compile = prefix, compile
        self._numbers: dict[str, int] = {}
        self._batch: dict[str, str] = {}
        self._declarations: set[str] = set()

    def kernel(self, name: str, frame: Frame) -> int:
        """The function's number. Stages that come out as the same code share one."""
        text = definition(frame, "#0")
        if text not in self._numbers:
            self._numbers[text] = len(self.callees)
            symbol = f"{self._prefix}{name}.{len(self.callees)}"
            self.callees.append(Callee(symbol, [text.count(pointer) > 1 for pointer in frame.parameters]))
            self._batch[symbol] = f"define hidden void @{symbol}{text}"
            self._declarations |= frame.code.declarations
            if sum(map(len, self._batch.values())) > _BATCH_CHARACTERS:
                self._flush()
        return self._numbers[text]

    def finish(self, internal: Mapping[str, Code], exported: Mapping[str, Code]) -> None:
        """With the functions that call the kernels, by their heads."""
        self._flush()
        functions = {f"internal {head}": code for head, code in internal.items()}
        functions |= {f"hidden {head}": code for head, code in exported.items()}
        declarations = {line for code in functions.values() for line in code.declarations}
        symbols = [head.partition("@")[2].partition("(")[0] for head in exported]
        self._add(declarations, (f"define {head} #0 {code}" for head, code in functions.items()), symbols)

    def _flush(self) -> None:
        if self._batch:
            self._add(self._declarations, self._batch.values(), list(self._batch))
        self._batch, self._declarations = {}, set()

    def _add(self, declarations: Iterable[str], functions: Iterable[str], symbols: list[str]) -> None:
        self.texts.append("\n".join([*sorted(declarations), *functions, self._attributes]))
        self.symbols.append(symbols)
        self._compile(self.texts[-1])
