"""Goes once the emitters say `Target`."""

from tosakit.compiler.cpu.codegen.target import Target

Machine = Target
