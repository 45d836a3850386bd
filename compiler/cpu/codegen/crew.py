"""The module's side of `runtime/crew.py`: offering a dispatch's work to helper threads, and their waiting loop.

Until a mailbox is attached, as under IREE's own tools, each workgroup simply does its share. Once one is, the
workgroups run one after another, so the first does the whole job with whichever helpers join it.
"""

from __future__ import annotations

from tosakit.compiler.cpu.codegen import launcher
from tosakit.compiler.cpu.machine import Machine
from tosakit.runtime.abi import mailbox

SHARE, ATTACH = "tosakit_share", "tosakit_attach"  # both take the launcher's parameters
ATTACH_EXPORT = "attach"

_IDLE_SPINS = 20_000  # about half a millisecond, after which a helper goes to sleep
_FIELDS = ("TICKET", "WORK", "SLOTS", "SLOT_COUNT", "WORKERS", "FLOAT_MODE", "HELD", "INSIDE", "CALLING", "EPOCH")
_ADDRESSES = "\n".join(f"%{name} = getelementptr i64, ptr %mailbox, i64 {getattr(mailbox, name)}" for name in _FIELDS)
_RELAX = {"x86_64": "pause", "aarch64": "isb"}
# IREE flushes denormals to zero, and a result must not depend on which thread computed it.
_FLOAT_MODE = {
    "x86_64": (
        "declare void @llvm.x86.sse.stmxcsr(ptr)\ndeclare void @llvm.x86.sse.ldmxcsr(ptr)",
        "call void @llvm.x86.sse.stmxcsr(ptr %FLOAT_MODE)",
        "call void @llvm.x86.sse.ldmxcsr(ptr %FLOAT_MODE)",
    ),
    "aarch64": (
        "declare i64 @llvm.aarch64.get.fpcr()\ndeclare void @llvm.aarch64.set.fpcr(i64)",
        "%mode = call i64 @llvm.aarch64.get.fpcr()\nstore i64 %mode, ptr %FLOAT_MODE",
        "%mode = load i64, ptr %FLOAT_MODE\ncall void @llvm.aarch64.set.fpcr(i64 %mode)",
    ),
}


def assembly(machine: Machine) -> str:
    """LLVM IR for `SHARE`, which stands in for the parallel launcher, and for `ATTACH`."""
    declarations, save_mode, adopt_mode = _FLOAT_MODE.get(machine.architecture, ("", "", ""))
    relax = f'call void asm sideeffect "{_RELAX.get(machine.architecture, "")}", ""()'
    return "\n".join([declarations, _ATTACH, _share(save_mode, relax), _serve(adopt_mode, relax)])


def attach_function(executable: str) -> str:
    """The exported function, in MLIR."""
    return f"""
    util.func public @{mailbox.ATTACH}(%mailbox: tensor<1xi64>) -> tensor<1xi64> {{
      %serve = flow.dispatch @{executable}::@{ATTACH_EXPORT}(%mailbox) : (tensor<1xi64>) -> tensor<1xi64>
      util.return %serve : tensor<1xi64>
    }}"""


_ATTACH = f"""
@attached = internal global ptr null

define void @{ATTACH}(ptr %slots, i64, i64, i64) noinline nounwind {{
  %second = getelementptr ptr, ptr %slots, i64 1
  %argument = load ptr, ptr %slots
  %result = load ptr, ptr %second
  %mailbox = load ptr, ptr %argument
  store volatile ptr %mailbox, ptr @attached
  store ptr @serve, ptr %result
  ret void
}}"""


def _share(save_mode: str, relax: str) -> str:
    """Closing the job and then counting helpers pairs with their joining and then checking that it is open."""
    work = f"@{launcher.symbol(is_parallel=True)}"
    return f"""
define void @{SHARE}(ptr %slots, i64 %worker, i64 %slot_count, i64 %workers) noinline nounwind {{
  %mailbox = load volatile ptr, ptr @attached
  {_ADDRESSES}
  %detached = icmp eq ptr %mailbox, null
  br i1 %detached, label %alone, label %choose
choose:
  %is_first = icmp eq i64 %worker, 0
  br i1 %is_first, label %claim, label %done
claim:
  %was_held = atomicrmw xchg ptr %HELD, i64 1 acquire
  %is_ours = icmp eq i64 %was_held, 0
  br i1 %is_ours, label %offer, label %alone
alone:
  call void {work}(ptr %slots, i64 %worker, i64 %slot_count, i64 %workers)
  br label %done
offer:
  store ptr {work}, ptr %WORK
  store ptr %slots, ptr %SLOTS
  store i64 %slot_count, ptr %SLOT_COUNT
  store i64 %workers, ptr %WORKERS
  {save_mode}
  %opened = atomicrmw add ptr %TICKET, i64 1 seq_cst
  call void {work}(ptr %slots, i64 0, i64 %slot_count, i64 %workers)
  %closed = atomicrmw add ptr %TICKET, i64 1 seq_cst
  br label %count
count:
  %inside = load atomic i64, ptr %INSIDE seq_cst, align 8
  %all_left = icmp eq i64 %inside, 0
  br i1 %all_left, label %release, label %linger
linger:
  {relax}
  br label %count
release:
  store atomic i64 0, ptr %HELD release, align 8
  br label %done
done:
  ret void
}}"""


def _serve(adopt_mode: str, relax: str) -> str:
    """The job may be another module's. The launcher writes to its slots, so each helper has a copy."""
    return f"""
define internal void @serve(ptr %mailbox, i64 %worker, i64 %epoch) noinline nounwind {{
entry:
  %slots = alloca i64, i64 {1 << launcher.SLOT_BITS}
  {_ADDRESSES}
  br label %watch
watch:
  %seen = phi i64 [0, %entry], [%seen, %rest], [%ticket, %leave]
  %idle = phi i64 [0, %entry], [%still_idle, %rest], [0, %leave]
  %current_epoch = load atomic i64, ptr %EPOCH monotonic, align 8
  %recalled = icmp ne i64 %current_epoch, %epoch
  %tired = icmp sgt i64 %idle, {_IDLE_SPINS}
  %over = or i1 %recalled, %tired
  br i1 %over, label %done, label %look
look:
  %ticket = load atomic i64, ptr %TICKET monotonic, align 8
  %is_open = trunc i64 %ticket to i1
  %is_new = icmp ne i64 %ticket, %seen
  %is_job = and i1 %is_open, %is_new
  br i1 %is_job, label %join, label %rest
rest:
  {relax}
  %calling = load atomic i64, ptr %CALLING monotonic, align 8
  %between_calls = icmp eq i64 %calling, 0
  %longer = add i64 %idle, 1
  %still_idle = select i1 %between_calls, i64 %longer, i64 0
  br label %watch
join:
  %joined = atomicrmw add ptr %INSIDE, i64 1 seq_cst
  %again = load atomic i64, ptr %TICKET seq_cst, align 8
  %in_time = icmp eq i64 %again, %ticket
  br i1 %in_time, label %read, label %leave
read:
  %workers = load i64, ptr %WORKERS
  %theirs = load ptr, ptr %SLOTS
  %slot_count = load i64, ptr %SLOT_COUNT
  %needed = icmp slt i64 %worker, %workers
  br i1 %needed, label %copy, label %leave
copy:
  %slot = phi i64 [0, %read], [%next_slot, %copy]
  %from = getelementptr i64, ptr %theirs, i64 %slot
  %to = getelementptr i64, ptr %slots, i64 %slot
  %address = load volatile i64, ptr %from
  store i64 %address, ptr %to
  %next_slot = add i64 %slot, 1
  %more = icmp slt i64 %next_slot, %slot_count
  br i1 %more, label %copy, label %help
help:
  {adopt_mode}
  %work = load ptr, ptr %WORK
  call void %work(ptr %slots, i64 %worker, i64 %slot_count, i64 %workers)
  br label %leave
leave:
  %left = atomicrmw sub ptr %INSIDE, i64 1 release
  br label %watch
done:
  ret void
}}"""
