"""The text of a self-test, shown and saved line by line, so that it survives a machine that locks up."""

import re
import sys
from pathlib import Path

from .promises import Verdict

NAME_WIDTH = 44
POSIX_FOLDERS = r"(?!/dev/)(?:/[^\s/'\"]+)+/"
# From a drive, a share or a known folder. A repr doubles each backslash, and Windows takes slashes too.
WINDOWS_FOLDERS = (
    r"(?:[A-Za-z]:|\\(?=\\)|/\.\.\./\.\.\.)(?:\\+[^\\/:*?\"<>|\n]+(?<! )(?=\\)|[\\/]+[^\s\\/:\"]+)*[\\/]+"
)
FOLDERS = re.compile(rf"(?<![\w.])(?:{WINDOWS_FOLDERS}|{POSIX_FOLDERS})")


def without_folders(text: str) -> str:
    """Leaves only a path's last part. Known folders go first: they may hold spaces or end in a name."""
    known = {str(folder) for folder in (Path(sys.prefix), Path.cwd(), Path.home()) if folder.name}
    for folder in sorted(known, key=len, reverse=True):
        spellings = r"[\\/]+".join(map(re.escape, re.split(r"[\\/]+", folder)))
        text = re.sub(rf"(?<![\w.]){spellings}(?!\w)", "/.../...", text, flags=re.IGNORECASE)
    return FOLDERS.sub(".../", text)


class Report:
    def __init__(self, path: Path) -> None:
        self.path = path
        path.write_text("")

    def say(self, text: str) -> None:
        text = without_folders(text)
        print(text, flush=True)
        with self.path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text + "\n")

    def row(self, status: str, name: str, details: str) -> None:
        self.say(f"{status:<8}{name:<{NAME_WIDTH}}" + details.replace("\n", "\n" + 8 * " "))

    def verdict(self, name: str, verdict: Verdict) -> None:
        kept = ", ".join(f"{what} ({figure})" if figure else what for what, figure in verdict.kept.items())
        broken = "".join(f"\nnot {promise}: {evidence}" for promise, evidence in verdict.broken.items())
        self.row("FAILED" if broken else "ok", name, kept + broken)
