"""The node and chunk protocol, and the engine that runs it."""
