"""Tasks, and reading them from users' tables, named formats and logs."""
