"""How a module's own kernels are entered. Compiled modules hold these positions, so they can never change."""

# The module's function that returns four addresses: of `run`, of `serve`, of its weights and of its memory.
# On x86-64 two more follow, since format 3: of `run` and `serve` in the calling convention of Windows.
BIND = "__bind"

# `run` takes a record of 64-bit words, with the address of each input and then each output from `FIRST_TENSOR` on.
# It returns 0 at the end and -1 - n for failure n. In a long loop it pauses, and returns the `POSITION` to resume at.
WEIGHTS, MEMORY, SCRATCH, POSITION, MAILBOX, TICKS, STATUS, FIRST_TENSOR = range(8)
# `MAILBOX` and `TICKS` may be null. The latter points to the clock's last reading, then a total for each phase.

# The memory starts with words that stand in for the record's in a call through IREE.
SHARED_MAILBOX, SHARED_TICKS, ARRIVALS = range(3)
# Then, for each `Padding` of the function, how many of its rows are padding in this call. Kernels may skip those.
PADDED_ROWS, MOST_PADDED_AXES = 3, 5
HEADER_BYTES = 64
