"""Landing pads and signed returns, with the notes that say so.

A linker keeps these protections for a program only if every object in it has them. Older CPUs skip the instructions.
"""

from __future__ import annotations

from tosakit.compiler.cpu import Target

# Flags of the module, which become the note, and attributes of its functions.
_PROTECTIONS = {
    "x86_64": (("cf-protection-branch", "cf-protection-return"), ""),
    "aarch64": (
        ("branch-target-enforcement", "sign-return-address", "guarded-control-stack"),
        '"branch-target-enforcement" "guarded-control-stack" "sign-return-address"="non-leaf" '
        '"sign-return-address-key"="a_key"',
    ),
}
_GROUP = "attributes #0 = {"
_LEAST_WINS = 8  # how LLVM merges a flag of two modules


def hardened(text: str, target: Target) -> str:
    """For LLVM IR whose functions all have the attributes `#0`."""
    flags, attributes = _PROTECTIONS.get(target.architecture if target.object_format == "ELF" else "", ((), ""))
    lines = [f'!{number} = !{{i32 {_LEAST_WINS}, !"{flag}", i32 1}}' for number, flag in enumerate(flags)]
    listed = ", ".join(f"!{number}" for number in range(len(flags)))
    if _GROUP not in text:
        text += f'\n{_GROUP}nounwind "no-builtins"}}'
    return "\n".join([text.replace(_GROUP, f"{_GROUP}{attributes} "), f"!llvm.module.flags = !{{{listed}}}", *lines])
