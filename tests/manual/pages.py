"""Reads the manual: its links, its anchors and its examples.

An example is made of these blocks:

    ```python           A script, if its first line is a comment such as `# train.py`. Otherwise
                        it is added to the end of the page's last script.
    ```console          Commands, each after "$ " and followed by lines that it prints. They run in
                        order, in an empty folder with every page's scripts and with docs/.
    ```console varies   The same, but numbers with a decimal point may come out differently.

A command must succeed, and print the lines shown in their order. It may print others too. "..."
stands for any text, and the time of day, a host's name and a pid for any other.

Blocks in any other language are not run, so `sh` is for what needs a cluster or takes long.
"""

import dataclasses
import re
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]

_ANYTHING = {
    r" *\.\.\. *": ".*",
    r"\d\d:\d\d:\d\d\.\d{3}": r"\d\d:\d\d:\d\d\.\d{3}",
    r"\(host \S+, pid \d+\)": r"\(host \S+, pid \d+\)",
}
_MEASURED = {r" *\d+\.\d+(?:e[+-]\d+)?": r" *-?\d+(\.\d+)?(e[+-]\d+)?"}


@dataclasses.dataclass
class Command:
    line: str
    shown: list[str]
    varies: bool = False

    def missing_from(self, output):
        """The first line shown that `output` lacks, or None."""
        printed = (line.rstrip() for line in output.splitlines())
        for line in self.shown:
            if line.strip() not in ("", "...") and not any(map(self._like(line), printed)):
                return line
        return None

    def _like(self, line):
        free = _ANYTHING | (_MEASURED if self.varies else {})
        pattern = ""
        for index, piece in enumerate(re.split(f"({'|'.join(free)})", line)):
            wild = (wild for text, wild in free.items() if re.fullmatch(text, piece))
            pattern += next(wild) if index % 2 else re.escape(piece)
        return re.compile(pattern).fullmatch


class Page:
    def __init__(self, path):
        self.path = path
        self.text = path.read_text(encoding="utf-8")
        self._tokens = MarkdownIt("commonmark").enable("table").parse(self.text)

    def __str__(self):
        return str(self.path.relative_to(ROOT))

    def links(self):
        """Those that stay in the repository, each as a path and an anchor."""
        inline = [child for token in self._tokens for child in token.children or ()]
        for target in filter(None, (t.attrGet("href") or t.attrGet("src") for t in inline)):
            if "://" not in target:
                file, _, anchor = target.partition("#")
                yield (self.path.parent / file).resolve() if file else self.path, anchor

    def anchors(self):
        """As GitHub makes them from the headings."""
        return [
            re.sub(r"[^\w\- ]", "", self._tokens[index + 1].content.lower()).replace(" ", "-")
            for index, token in enumerate(self._tokens)
            if token.type == "heading_open"
        ]

    def scripts(self):
        """The text of each by its name. Python that belongs to none is under None."""
        scripts, name = {}, None
        for block in self._blocks("python"):
            if title := re.match(r"# (\w+\.py)\n", block.content):
                name = title[1]
            scripts[name] = scripts.get(name, "") + block.content
        return scripts

    def commands(self):
        commands = []
        for block in self._blocks("console"):
            assert block.content.startswith("$ "), f"{self}: a console block lacks its command"
            for text in re.split(r"^\$ ", block.content, flags=re.MULTILINE)[1:]:
                line, *shown = text.splitlines()
                commands.append(Command(line, shown, "varies" in block.info.split()))
        return commands

    def _blocks(self, language):
        return [t for t in self._tokens if t.type == "fence" and t.info.split()[:1] == [language]]


PAGES = [Page(path) for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])]
