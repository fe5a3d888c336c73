"""The control messages between the controller, agents and ranks."""
