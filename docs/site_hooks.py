"""Hooks for MkDocs. Pages link to ../examples/, which lies outside docs/, so the site gets a copy."""

from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent


def on_files(files, config):
    for path in sorted((ROOT / "examples").glob("*.*")):
        files.append(File(f"examples/{path.name}", str(ROOT), config.site_dir, config.use_directory_urls))
    return files


def on_page_markdown(markdown, **_):
    return markdown.replace("../examples/", "examples/")
