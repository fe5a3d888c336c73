"""MkDocs hooks that add the specifications, which lie beside their code, to the built manual.

In the site, a specification keeps its path and the pages of docs/ move up to the root. The links
between them are written for the repository, so they are corrected here.
"""

from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
SPECIFICATIONS = [
    "checkpoints/FORMAT.md",
    "orchestrator/FORMAT.md",
    "streams/PROTOCOL.md",
    "streams/datasets/FORMAT.md",
]


def on_files(files, config):
    for name in SPECIFICATIONS:
        files.append(File.generated(config, name, abs_src_path=str(ROOT / name)))


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri in SPECIFICATIONS:
        return markdown.replace("../docs/", "../")
    return markdown.replace("](../", "](")
