"""Says why a task that this folder has seen before runs again."""

from ..resume.records import Recipe

RERUN_PART = "--rerun"


def why_again(recipe: Recipe, earlier: list[Recipe], has_dependencies: bool) -> str:
    if is_known(recipe, earlier):
        new = "arguments or dependencies" if has_dependencies else "arguments"
        return f"{recipe.task} runs for the calls that did not finish before, or have new {new}."
    old = earlier[-1]
    if old.parts.get(RERUN_PART) != recipe.parts.get(RERUN_PART):
        return f"{recipe.task} runs again, as --rerun asked."
    changed = [label for label, part in recipe.parts.items() if old.parts.get(label, part) != part]
    if old.additions is not None and recipe.additions is not None:
        changed += sorted({label for label, _ in old.additions.items() ^ recipe.additions.items()})
    named = ", ".join(changed[:4] or ["what it refers to"]) + (" and more" if changed[4:] else "")
    return f"{recipe.task} runs again, because {named} changed."


def is_known(recipe: Recipe, earlier: list[Recipe]) -> bool:
    return any(
        old.digest == recipe.digest and old.additions in (None, recipe.additions) for old in earlier
    )
