"""The shell lines that start a run again, and what changed between its starts."""

from ranktide.common.text import shell_word

from ..formats import timeline as r


def shell_line(words: list[str]) -> str:
    return " ".join(map(shell_word, words))


def commands(start: r.Start) -> list[str]:
    """Empty for a run that was started interactively."""
    if not start.command:
        return []
    assignments = [
        f"{name}={shell_word(text)} "
        for name, text in start.settings.items()
        if name.startswith(("RANKTIDE_", "MPI4PY_"))  # Slurm and modules set the others
    ]
    return [shell_line(["cd", start.cwd]), "".join(assignments) + shell_line(start.command)]


def changes(before: r.Start, after: r.Start) -> list[str]:
    """What a later start did otherwise, since that may explain results that differ."""
    old, new = before.software | before.packages, after.software | after.packages
    found = [
        f"{name} {old[name]} → {new[name]}" for name in new if old.get(name, new[name]) != new[name]
    ]
    if before.command != after.command:
        found.insert(0, f"the command before was {shell_line(before.command) or 'interactive'}")
    return found
