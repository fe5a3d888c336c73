"""How each collective moves and reduces its data."""
