"""Joins policy and system: the loop, the control server and the subscribers to events."""
