"""SMART: teaching a student to call a tool only for what it does not know."""
