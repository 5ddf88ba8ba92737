"""Text-to-SQL on SQLite, scored by execution match."""
