"""What the manual points to, and what points to it, must exist."""

import re
import subprocess
import sys

import pytest
from manual_pages import PAGES, spans, tokens

from support import ROOT

PACKAGES = ["checkpoints", "collectives", "common", "orchestrator", "slurm", "streams", "workers"]
SOURCES = [
    path
    for package in PACKAGES
    for path in (ROOT / package).rglob("*")
    if path.suffix in (".py", ".c", ".h", ".f90")
]


@pytest.mark.slow
def test_the_site_builds_with_the_readmes_links_and_loads_nothing_from_the_network(tmp_path):
    """In strict mode, MkDocs refuses a broken link or anchor, and a page that no menu lists."""
    argv = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr

    remote = r"""(<(?!a\b)\w+[^<>]*\b(src|href)=|url\(|@import )["']?(https?:)?//"""
    for path in [*tmp_path.rglob("*.html"), *tmp_path.rglob("*.css")]:
        assert not re.search(remote, path.read_text()), path

    readme = tokens(ROOT / "README.md")
    for link in filter(None, (token.attrGet("href") or token.attrGet("src") for token in readme)):
        path, _, anchor = link.partition("#")
        assert (ROOT / path).exists()
        if anchor:
            built = tmp_path / (ROOT / path).with_suffix(".html").name
            assert f'id="{anchor}"' in built.read_text(), link


def test_paths_in_the_repository_exist():
    pattern = re.compile(r"(benchmarks|examples|tests)/[\w./-]+|\w+/[\w/]+\.py")
    paths = {span for page in PAGES for span in spans(page) if pattern.fullmatch(span)}
    folders = [ROOT, ROOT / "orchestrator"]
    assert paths and not [path for path in paths if not any((f / path).exists() for f in folders)]


def test_variables_and_constants_exist():
    def names(paths):
        return {name for path in paths for name in re.findall(r"RANKTIDE_\w+", path.read_text())}

    assert not names(PAGES) - names(SOURCES)


def test_pages_that_the_source_names_exist():
    named = {page for path in SOURCES for page in re.findall(r"\w+/[\w/-]+\.md", path.read_text())}
    assert named and not [page for page in named if not (ROOT / page).exists()]
