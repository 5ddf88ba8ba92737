"""Question answering with a search tool."""
