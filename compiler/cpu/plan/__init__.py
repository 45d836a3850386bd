"""From stages to phases, tasks and places in memory."""
