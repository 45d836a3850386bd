"""The one executable of a module: a thin export for each dispatch, which calls into our kernels' objects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tosakit.compiler.backend.iree import entries
from tosakit.runtime.abi.launch import MEMORY, WEIGHTS

SYMBOL = "tosakit_kernels"

_NO_PIPELINE = "translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>"
_LINKED = 'hal.import.static = true, sym_visibility = "private"'
_BINDING = "memref<1xi8, strided<[1], offset: ?>>"  # IREE packs tensors into shared buffers, hence the offset
_METADATA = "memref<i8>, index, index, index"


class Exports:
    """Every export's first bindings are the weights and the memory. The others are named by words of the record."""

    def __init__(self) -> None:
        self._heads: list[str] = []
        self._bodies: list[str] = []
        self._callees: dict[str, str] = {}

    def entering(
        self, callee: str, bound: Sequence[int], numbers: Mapping[int, int], staged: Mapping[int, int], workers: int = 1
    ) -> str:
        """One that fills a record, also with `numbers` and with the addresses of offsets in the memory."""
        words = [WEIGHTS, MEMORY, *bound, *numbers, *staged]
        lines = [f"%word{word} = arith.constant {number} : i64" for word, number in numbers.items()]
        lines += [_in_memory(f"word{word}", offset) for word, offset in staged.items()]
        lines += [
            f"%count = arith.constant {max(words) + 1} : i64",
            "%record = llvm.alloca %count x i64 : (i64) -> !llvm.ptr",
        ]
        for word in words:
            lines += [
                f"%at{word} = llvm.getelementptr %record[{word}] : (!llvm.ptr) -> !llvm.ptr, i64",
                f"llvm.store %word{word}, %at{word} : i64, !llvm.ptr",
            ]
        return self._add(bound, [*lines, self._call(callee, "%record", "!llvm.ptr")], workers)

    def copying(self, places: Mapping[int, tuple[int, int]], *, inwards: bool) -> str:
        """One that copies each binding to or from an offset in the memory, for a count of bytes."""
        lines = []
        for word, (offset, size) in places.items():
            sides = [f"%staged{word}", f"%word{word}"][:: 1 if inwards else -1]
            lines += [_in_memory(f"staged{word}", offset), f"%size{word} = arith.constant {size} : i64"]
            lines.append(self._call(entries.COPY, ", ".join([*sides, f"%size{word}"]), "i64, i64, i64"))
        return self._add(list(places), lines, 1)

    def mlir(self) -> str:
        callees = [f"llvm.func @{name}({kinds}) attributes {{{_LINKED}}}" for name, kinds in self._callees.items()]
        return "\n".join(
            [f"stream.executable private @{SYMBOL} {{", *self._heads, "builtin.module {", *callees, *self._bodies, "}}"]
        )

    def _call(self, callee: str, arguments: str, kinds: str) -> str:
        self._callees[callee] = kinds
        return f"llvm.call @{callee}({arguments}) : ({kinds}) -> ()"

    def _add(self, bound: Sequence[int], lines: Sequence[str], workers: int) -> str:
        symbol, words = f"dispatch_{len(self._heads)}", [WEIGHTS, MEMORY, *bound]
        self._heads.append(
            f"""stream.executable.export public @{symbol} workgroups() -> (index, index, index) {{
              %workers = arith.constant {workers} : index
              %one = arith.constant 1 : index
              stream.return %workers, %one, %one : index, index, index
            }}"""
        )
        arguments = ", ".join(f"%binding{word}: !stream.binding" for word in words)
        head = f"func.func @{symbol}({arguments}) attributes {{{_NO_PIPELINE}}} {{ %zero = arith.constant 0 : index"
        self._bodies.append("\n".join([head, *map(_address_of, words), *lines, "return }"]))
        return symbol


def _address_of(word: int) -> str:
    return f"""%memory{word} = stream.binding.subspan %binding{word}[%zero] : !stream.binding -> {_BINDING}
        %parts{word}:4 = memref.extract_strided_metadata %memory{word} : {_BINDING} -> {_METADATA}
        %start{word} = memref.extract_aligned_pointer_as_index %parts{word}#0 : memref<i8> -> index
        %sum{word} = arith.addi %start{word}, %parts{word}#1 : index
        %word{word} = arith.index_cast %sum{word} : index to i64"""


def _in_memory(name: str, offset: int) -> str:
    return f"%{name}_offset = arith.constant {offset} : i64\n%{name} = arith.addi %word{MEMORY}, %{name}_offset : i64"
