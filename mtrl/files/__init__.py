"""Reading files as people save them, and writing files that survive a crash."""
