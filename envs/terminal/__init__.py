"""`mtrl/terminal`: Harbor tasks, their images, and the verifier that judges them."""
