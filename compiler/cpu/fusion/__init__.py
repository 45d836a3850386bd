"""From TOSA ops to stages."""
