"""The `avatar` command: parsing and printing only."""
