"""Turns a task and a config into a storage plan. It reads no file, clock or cluster."""
