"""The stages: one module for each kind of loop nest."""
