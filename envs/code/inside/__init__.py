"""Sent to sandboxes as source. It needs only the standard library, and pytest for some tasks."""
