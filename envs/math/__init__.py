"""Math problems, and a Python tool to work them out with."""
