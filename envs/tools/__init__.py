"""Tools, from Python functions and from MCP servers."""
