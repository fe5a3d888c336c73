"""How an agent serves and frees its node's checkpoint memory."""
