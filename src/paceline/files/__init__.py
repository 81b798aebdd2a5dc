"""Files that are written whole or not at all, and that never run code when read."""
