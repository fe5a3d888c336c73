"""The sockets, pipes and shared pages between an agent and its ranks."""
