"""Reading and writing #SBATCH lines, whose quoting is not the shell's."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ..errors import SlurmError

MEMORY_FORMS = ("mem", "mem-per-cpu", "mem-per-gpu")
_LONG_NAMES = {
    "A": "account", "a": "array", "b": "begin", "C": "constraint", "c": "cpus-per-task",
    "D": "chdir", "d": "dependency", "e": "error", "F": "nodefile", "G": "gpus", "H": "hold",
    "J": "job-name", "k": "no-kill", "L": "licenses", "M": "clusters", "m": "distribution",
    "N": "nodes", "n": "ntasks", "O": "overcommit", "o": "output", "p": "partition", "Q": "quiet",
    "q": "qos", "S": "core-spec", "s": "oversubscribe", "t": "time", "W": "wait", "w": "nodelist",
    "x": "exclude",
}  # fmt: skip
_WORD = re.compile(r"""(?:\\.|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[^\s"'\\#])+|\S""")


class Directive(NamedTuple):
    name: str  # the long form, without dashes in front
    value: str | None = None

    def argument(self) -> str:
        return f"--{self.name}" if self.value is None else f"--{self.name}={self.value}"

    def line(self) -> str:
        if self.value is None or re.fullmatch(r"[\w@%+=:,./-]+", self.value):
            return f"#SBATCH {self.argument()}"
        if any(character in self.value for character in "\n\r\0"):
            raise SlurmError(
                f"Slurm's --{self.name} cannot hold a line break or a null character, "
                f"as {self.value!r} does. Choose another."
            )
        escaped = re.sub(r'["\\]', r"\\\g<0>", self.value)
        return f'#SBATCH --{self.name}="{escaped}"'


def parse_options(text: str) -> list[Directive]:
    """Read options as they follow #SBATCH: `--qos=high`, `--qos high`, `-q high` or `-qhigh`."""
    options: list[Directive] = []
    for word in _words(text):
        if match := re.fullmatch(r"--([a-z][\w-]*)(?:=(.*))?", word, re.DOTALL):
            options.append(Directive(match[1], match[2]))
        elif word.startswith("-") and word[1:2] in _LONG_NAMES:
            options.append(Directive(_LONG_NAMES[word[1]], word[2:] or None))
        elif options and options[-1].value is None and not word.startswith("-"):
            options[-1] = options[-1]._replace(value=word)
        else:
            raise SlurmError(
                f"In {text.strip()!r}, {word!r} is not an sbatch option. "
                "Write the long form, such as --qos=high, and quote a value that holds spaces."
            )
    return options


def _words(text: str) -> Iterator[str]:
    for word in _WORD.findall(text):
        if word == "#":
            return
        if word in ("'", '"', "\\"):
            raise SlurmError(f"{text.strip()!r} has a {word} without its partner.")
        unquoted = re.sub(
            r"""\\.|(["'])((?:\\.|[^\\])*?)\1""", lambda m: m[2] if m[1] else m[0], word
        )
        yield re.sub(r"\\(.)", r"\1", unquoted)


def _header(lines: list[str]) -> Iterator[tuple[int, list[Directive]]]:
    for number, line in enumerate(lines):
        if line.startswith("#SBATCH"):
            try:
                yield number, parse_options(line.removeprefix("#SBATCH"))
            except SlurmError:
                continue  # `hetjob`, or a form that only sbatch needs to understand
        elif line.strip() and not line.lstrip().startswith("#"):
            return


def directives_of(script: str) -> dict[str, str | None]:
    return dict(option for _, options in _header(script.split("\n")) for option in options)


def without_directives(script: str, names: Collection[str]) -> str:
    lines = script.split("\n")
    for number, options in _header(lines):
        if any(option.name in names for option in options):
            kept = [option.line() for option in options if option.name not in names]
            lines[number] = "\n".join(kept) or "#"
    return "\n".join(lines)
