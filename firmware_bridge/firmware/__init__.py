"""The reference C firmware. docs/firmware.md is its guide."""
