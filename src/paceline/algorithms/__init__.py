"""One file an algorithm: settings, and pure functions of an explicit state."""
