"""The memory through which a dispatch shares its work with the runtime's helper threads.

Compiled modules hold these positions, so they can never change. Each is an index of a 64-bit word.
"""

ATTACH = "__attach_crew"  # the module's function that takes the mailbox's address, and returns that of `serve`

# Written by the dispatch that holds the mailbox. An odd ticket is a job that helpers may still join.
TICKET, WORK, SLOTS, SLOT_COUNT, WORKERS, FLOAT_MODE = range(6)
# Each of these starts a cache line.
HELD = 8
INSIDE = 16  # how many helpers have joined the job and not yet left
# Written by the runtime. Helpers do not tire while a call is under way, and leave when the epoch changes.
CALLING, EPOCH = 24, 25
WORDS = 32
