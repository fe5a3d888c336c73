"""The scheduler: a pure state machine that places gangs and feeds them calls."""
