"""The Python side of the ops: their functions, and what the extension declares about them."""
