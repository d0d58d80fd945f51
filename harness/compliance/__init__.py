"""Reading and judging logs."""
