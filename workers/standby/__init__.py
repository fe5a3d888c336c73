"""Standby processes, from which a restarted rank is forked with torch already imported."""
