"""Goes once the emitters say `ConstantPool`."""

from tosakit.compiler.cpu.codegen.constants import ConstantPool

Pool = ConstantPool
