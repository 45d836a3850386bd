"""From float TOSA to integer TOSA, or to compact weights."""
