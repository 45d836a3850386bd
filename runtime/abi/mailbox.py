"""The memory through which the thread that runs a module shares each phase with helper threads.

Compiled modules hold these positions, so they can never change. Each is an index of a 64-bit word.
"""

# Written by the thread that holds the mailbox. A ticket is the phase's serial number, then its count of tasks.
TICKET, WORK, RECORD, TASKS, WORKERS, FLOAT_MODE = range(6)
COUNT_BITS = 10
MOST_TASKS = (1 << COUNT_BITS) - 1
# Each of these starts a cache line.
HELD = 8
FINISHED = 16  # how many tasks the helpers have ever done
CALLING, EPOCH = 24, 25  # written by the runtime: helpers do not tire during a call, and leave when the epoch changes
CLAIMS, CLAIM_WORDS = 32, 8  # for each task, the last ticket under which it was taken

# A module of format 1 has this function, from a mailbox's address to that of `serve`. Only the runtime's two words
# mean the same to it, so it shares no mailbox with later modules.
ATTACH = "__attach_crew"


def size_in_bytes(tasks: int) -> int:
    return 8 * (CLAIMS + CLAIM_WORDS * tasks)
