"""Lengths known at run time: what each op of the builder does with a tensor whose shape varies.

Importing this registers the rules. What is exported is for frontends, to make and to read such sizes.
"""

from tosakit.compiler.tosa.lengths import control, indexing, layout, mixing, windows
from tosakit.compiler.tosa.lengths.axes import counted_axis, masked, stored
from tosakit.compiler.tosa.lengths.layout import span
from tosakit.compiler.tosa.lengths.mixing import causally
from tosakit.compiler.tosa.lengths.selection import chosen, compress, nonzero, unique, unravel
from tosakit.compiler.tosa.lengths.values import computed, contents, size_from

__all__ = [
    "causally",
    "chosen",
    "compress",
    "computed",
    "contents",
    "control",
    "counted_axis",
    "indexing",
    "layout",
    "masked",
    "mixing",
    "nonzero",
    "size_from",
    "span",
    "stored",
    "unique",
    "unravel",
    "windows",
]
