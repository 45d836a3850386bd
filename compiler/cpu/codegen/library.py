"""The functions of a module, as LLVM IR."""

from __future__ import annotations

from collections.abc import Mapping

from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.frame import Frame
from tosakit.compiler.cpu.codegen.launcher import Callee

_ATTRIBUTES = 'noinline nounwind "no-builtins"'  # or copy loops become calls to a slow memcpy


def definition(frame: Frame, attributes: str = _ATTRIBUTES) -> str:
    """A stage's function, from just after its name."""
    pointers = "".join(f"ptr noalias {pointer}, " for pointer in frame.parameters)
    return f"({pointers}i64 %first, i64 %stop) {attributes} {frame.code}"


class Library:
    def __init__(self) -> None:
        self.callees: list[Callee] = []
        self._numbers: dict[str, int] = {}
        self._declarations: set[str] = set()

    def kernel(self, name: str, frame: Frame) -> int:
        """The function's number. Stages that come out as the same code share one."""
        text = definition(frame, "#0")
        if text not in self._numbers:
            self._numbers[text] = len(self.callees)
            self.callees.append(Callee(f"{name}_code{len(self.callees)}", len(frame.parameters)))
            self._declarations |= frame.code.declarations
        return self._numbers[text]

    def assembly(self, internal: Mapping[str, Code], exported: Mapping[str, Code], tuned_for: str) -> str:
        """The kernels, and other functions by their heads."""
        others = {f"internal {head}": code for head, code in internal.items()} | dict(exported)
        declarations = self._declarations.union(*(code.declarations for code in others.values()))
        kernels = (f"define internal void @{self.callees[n].symbol}{text}" for text, n in self._numbers.items())
        functions = (f"define {head} #0 {code}" for head, code in others.items())
        tuning = f'"tune-cpu"="{tuned_for}"' if tuned_for else ""
        return "\n".join([*sorted(declarations), *kernels, *functions, f"attributes #0 = {{{_ATTRIBUTES} {tuning}}}"])
