"""A Dockerfile as commands for a lasting shell, whose folder and variables then carry over."""

import json
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress

from mtrl.envs.sandbox.local_shell import FIRST_VARIABLES
from mtrl.envs.terminal.harbor import Unusable

CONTEXT = "/.context"
"""Where the files beside the Dockerfile lie during the build."""
_WITHOUT_EFFECT = {
    *("CMD", "ENTRYPOINT", "EXPOSE", "HEALTHCHECK", "LABEL", "MAINTAINER", "ONBUILD"),
    *("STOPSIGNAL", "USER", "VOLUME"),
}
_HEREDOC = re.compile(r"(?<!\S)\d*<<(-?)([\"']?)([A-Za-z_]\w*)\2")
_QUOTED = r""""(?:\\.|[^"\\])*"|'[^']*'|\\."""
_FLAGS = re.compile(r"(--\S+\s+)*")
_COPY = """(set -e; shopt -s dotglob; target={target}; [[ $target = /* ]] || target=$PWD/$target
cd {context}; set -- {sources}
for source; do
  if [[ -d $source ]]; then mkdir -p "$target"; cp -a "$source/." "$target"; continue; fi
  [[ $# = 1 && $target != */ && $target != */. ]] || mkdir -p "$target"
  mkdir -p "$(dirname "$target")"; cp -p "$source" "$target"; {chmod}
done)"""
_CHMOD = 'chmod {} "$target$([[ -d $target ]] && echo "/${{source##*/}}")"'


def commands_of(text: str) -> Iterator[tuple[str, str]]:
    """Each instruction's first line, and its command."""
    shell, stages = ["/bin/sh", "-c"], 0
    of_env, of_arg = set[str](), set[str]()  # the names that ENV and ARG have set
    for word, rest, document in _instructions(text):
        line, flags = f"{word} {rest}", rest[: len(rest) - len(_FLAGS.sub("", rest, count=1))]
        rest = rest.removeprefix(flags)
        if (stages := stages + (word == "FROM")) > 1 or "--from" in flags:
            raise Unusable("its Dockerfile has more than one stage")
        if word == "FROM" and "python" in rest:
            yield line, "command -v python || ln -s $(command -v python3) /usr/local/bin/python"
        elif word == "SHELL":
            shell = _as_a_list(rest) or shell
        elif word == "WORKDIR":
            yield line, f"mkdir -p -- {_as_one_word(rest)} && cd -- {_as_one_word(rest)}"
        elif word == "ENV":
            name, value = (*rest.split(maxsplit=1), "", "")[:2]
            words = _words(rest) if "=" in name else [f"{name}={_as_one_word(value)}"]
            of_env.update(map(_name_in, words))
            yield line, f"export -- {' '.join(words)}"
        elif word == "ARG":
            words = [each for each in _words(rest) if _name_in(each) not in of_env]
            of_arg.update(map(_name_in, words))
            yield line, f"export -- {' '.join(words)}"
        elif word == "RUN":
            is_a_script = document and _HEREDOC.fullmatch(rest)
            script = document.rpartition("\n")[0] if is_a_script else f"{rest}\n{document}"
            yield line, shlex.join(_as_a_list(rest) or [*shell, script])
        elif word in ("COPY", "ADD"):
            yield line, _copying(word, rest, flags, document)
        elif word not in (*_WITHOUT_EFFECT, "FROM"):
            raise Unusable(f"its Dockerfile has the unknown instruction {word[:40]}")
    for name in sorted(of_arg - of_env):  # an ARG lasts only for the build
        first = FIRST_VARIABLES.get(name)
        yield "ARG", f"export {name}={first}" if first else shlex.join(["unset", name])


def _name_in(assignment: str) -> str:
    return assignment.partition("=")[0]


def _instructions(text: str) -> Iterator[tuple[str, str, str]]:
    """Each one's word, its arguments, and the here-documents after it with their last lines."""
    lines = iter(text.split("\n"))
    content = (line for line in lines if line.strip() and not line.lstrip().startswith("#"))
    for line in content:
        while line.rstrip().endswith("\\"):
            line = line.rstrip()[:-1] + next(content, "")
        word, rest = (*line.split(maxsplit=1), "", "")[:2]
        document = []
        unquoted = re.sub(rf"(<<-?[\"']\w+[\"'])|{_QUOTED}", r"\1", rest)
        for strips_tabs, _, end in _HEREDOC.findall(unquoted):
            for following in lines:
                document.append(following.lstrip("\t") if strips_tabs else following)
                if document[-1] == end:
                    break
        yield word.upper(), rest.strip(), "\n".join(document)


def _copying(word: str, rest: str, flags: str, document: str) -> str:
    *sources, target = list(map(_as_one_word, _as_a_list(rest))) or _words(rest) or [""]
    if word == "ADD" and re.search(r"://|\.(tar|tgz)\b", " ".join(sources)):
        raise Unusable("its Dockerfile uses ADD to fetch or to unpack")
    if not sources:
        raise Unusable(f"its Dockerfile has a {word} with no target")
    mode = re.search(r"--chmod=(\d+)", flags)
    writing = ""
    if heredoc := _HEREDOC.match(rest):
        sources, writing = [heredoc[3]], f"cat > {CONTEXT}/{heredoc[3]} {heredoc[0]}\n{document}\n"
    return writing + _COPY.format(
        target=target,
        context=CONTEXT,
        sources=" ".join(f"./{source}" for source in sources),
        chmod=_CHMOD.format(mode[1]) if mode else "",
    )


def _as_a_list(rest: str) -> list[str]:
    with suppress(ValueError, RecursionError):
        if isinstance(words := json.loads(rest), list):
            return list(map(str, words))
    return []


def _words(rest: str) -> list[str]:
    return list(map(_as_one_word, re.findall(rf"(?:{_QUOTED}|\S)+", rest)))


def _as_one_word(text: str) -> str:
    """Quotes and variables mean to Docker what they mean to bash, but its operators do not."""
    kept_or_escaped = rf"({_QUOTED}|\$\{{)|[\s;&|<>()`~{{]"
    return re.sub(kept_or_escaped, lambda found: found[1] or f"\\{found[0]}", text)
