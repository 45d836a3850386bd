"""The module, typed handles on its ops, creating and folding one op, and the rewrite driver."""
