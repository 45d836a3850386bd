"""LiteRT's number formats and rounding rules, written with the TOSA builder.

The builder evaluates ops on constants, so one formula serves both at run time and to fill a table.
"""
