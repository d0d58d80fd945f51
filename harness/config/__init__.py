"""Reading what users write: system files and settings."""
