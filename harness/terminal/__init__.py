"""What the user sees: lines, tables and progress, and numbers as text."""
