"""The lowerings, one module per family of ops. The registry imports every module in here."""
