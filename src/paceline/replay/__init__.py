"""Replay that lives on the device, as pure functions that run inside the compiled round."""
