"""Chats: their messages, the actions in them, and the renderers that turn them into tokens."""
