"""What MkDocs needs to render the README and the docstrings as they are written."""

import importlib
import logging
import re
from pathlib import Path
from typing import Any

from markdown import Extension, Markdown
from markdown.inlinepatterns import SimpleTextInlineProcessor
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files
from pygments.formatters import HtmlFormatter


class PlainMathematics(Extension):
    """Keep `X*X` and `<u, v>` as text. Write italics with underscores."""

    def extendMarkdown(self, md: Markdown) -> None:
        md.inlinePatterns.register(SimpleTextInlineProcessor(r"((?<!\*)\*(?!\*))"), "star", 75)
        md.inlinePatterns.deregister("html")
        md.preprocessors.deregister("html_block")


@event_priority(100)  # before mkdocstrings copies the extensions
def on_config(config: Any) -> None:
    config.markdown_extensions.append(PlainMathematics())


def on_files(files: Files, config: Any) -> None:
    for source, page in (("README.md", "index.md"), ("CHANGELOG.md", "CHANGELOG.md")):
        text = (Path(config.config_file_path).parent / source).read_text(encoding="utf-8")
        files.append(File.generated(config, page, content=re.sub(r"\]\(docs/", "](", text)))
    files.append(File.generated(config, "pygments.css", content=HtmlFormatter().get_style_defs(".highlight")))


def on_post_build(config: Any) -> None:
    """A name with no docstring, or one that a module hides, would be left out of the reference in silence."""
    pages = list(Path(config.site_dir, "reference").glob("*/index.html"))
    anchors = re.findall(r'id="riemtorch[\w.]*\.(\w+)"', "".join(page.read_text("utf-8") for page in pages))
    for page in pages:
        module = importlib.import_module(f"riemtorch.{page.parent.name}".removesuffix(".riemtorch"))
        for name in set(module.__all__) - set(anchors):
            if getattr(getattr(module, name), "__module__", "").startswith("riemtorch"):
                logging.getLogger("mkdocs.hooks").warning(f"the reference lacks {module.__name__}.{name}")
