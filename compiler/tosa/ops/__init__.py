"""The op builders: a function for each TOSA op, and for each formula and extension that ops spell."""
