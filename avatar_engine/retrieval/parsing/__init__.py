"""Reading a query: its spelling, the entities that it names, and its constraints."""
