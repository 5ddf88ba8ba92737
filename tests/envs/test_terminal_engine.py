"""`images=docker`, against a stand-in that speaks the Engine API and exports a tiny system."""

import io
import json
import re
import shutil
import subprocess
import tarfile
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import UnixStreamServer
from tempfile import TemporaryDirectory
from threading import Thread
from urllib.parse import parse_qs, urlsplit

import gymnasium as gym
import pytest
from harbor_tasks import needs_a_shell, passes_if, reward_of, run, write_task  # noqa: F401

from mtrl import UsageError

OF_THE_IMAGE = {
    "etc/release": "tiny\n",
    "srv/old/file": "",
    "srv/gone": "",
    "usr/local/bin/.keep": "",
}


def exported(outside):
    """Some programs and their libraries, and members that try to write to `outside`."""
    programs = [shutil.which(name) for name in ("bash", "mkdir", "rm", "ls", "ln", "cat", "chmod")]
    needed = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    contents = {f"bin/{Path(path).name}": Path(path).read_bytes() for path in programs}
    contents |= {p[1:]: Path(p).read_bytes() for p in set(re.findall(r"(/\S+) \(0x", needed))}
    contents |= {path: text.encode() for path, text in OF_THE_IMAGE.items()}
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:

        def add(name, data=b"", **fields):
            member = tarfile.TarInfo(name)
            for field, value in {"mode": 0o755, "size": len(data), **fields}.items():
                setattr(member, field, value)
            archive.addfile(member, io.BytesIO(data))

        for folder in sorted({above for path in contents for above in Path(path).parents}):
            add(f"{folder}/", type=tarfile.DIRTYPE)
        for path, data in contents.items():
            add(path, data)
        add("etc/same", type=tarfile.LNKTYPE, linkname="etc/release")
        add("link", type=tarfile.SYMTYPE, linkname=str(outside))
        add("link/through")
        add(f"{'../' * 20}{outside}/above")
        add("stolen", type=tarfile.LNKTYPE, linkname="link/secret")
    return packed.getvalue()


@pytest.fixture
def engine(monkeypatch, tmp_path):
    """The requests that it has had, and the Dockerfiles by their tags."""
    requests, built = [], {}
    (outside := tmp_path / "outside").mkdir()
    (outside / "secret").write_text("swordfish")

    def answer(method, url, body):
        match method, url.path.split("/")[1:]:
            case "POST", ["build"]:
                with tarfile.open(fileobj=io.BytesIO(body)) as context:
                    text = context.extractfile("Dockerfile").read().decode()
                if "RUNN" in text:
                    return 400, {"message": "unknown instruction: RUNN"}
                if "RUN false" in text:
                    return (
                        200,
                        b'{"stream": "Step 2"}\r\n{"errorDetail": {"message": "code: 1"}}\r\n',
                    )
                built[parse_qs(url.query)["t"][0]] = text
                return 200, {"stream": "Successfully built"}
            case "GET", ["images", tag, "json"] if tag in built:
                config = {"Env": ["PATH=/usr/local/bin:/bin", "A=b=c"], "WorkingDir": "/srv"}
                return 200, {"Config": config}
            case "POST", ["containers", "create"] if json.loads(body)["Image"] in built:
                return 201, {"Id": "c0ffee", "Warnings": []}
            case "GET", ["containers", "c0ffee", "export"]:
                return 200, exported(outside)
            case "DELETE", ["containers", "c0ffee"]:
                return 204, b""
        return 404, {"message": "page not found"}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.command)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, content = answer(self.command, urlsplit(self.path), body)
            self.send_response_only(status)
            self.end_headers()
            self.wfile.write(
                content if isinstance(content, bytes) else json.dumps(content).encode()
            )

        do_POST = do_DELETE = do_GET

    with TemporaryDirectory() as short, UnixStreamServer(f"{short}/sock", Handler) as server:
        monkeypatch.setenv("DOCKER_HOST", f"unix://{short}/sock")
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield requests, built
        server.shutdown()
    assert [path.name for path in outside.iterdir()] == ["secret"]


def test_a_task_runs_on_its_own_image_with_the_same_snapshots_and_guards(engine, tmp_path):
    solve = "rm -r gone old; mkdir old; echo new >> /etc/release"
    check = '[ "$(ls -A old)" = "" -a ! -e gone ] && [[ $(cat /etc/release) = tiny?new ]]'
    changes = {"solution/solve.sh": solve, "tests/test.sh": passes_if(check)}
    changes["task.toml"] = '[environment]\ndocker_image = "tiny:1"'
    with gym.make(
        "mtrl/terminal", data=write_task(tmp_path / "a", changes), images="docker"
    ) as made:
        env = made.unwrapped
        env.reset()
        assert (
            run(env, "echo $PWD $A * /usr/*; cat /etc/same") == "/srv b=c gone old /usr/local\ntiny"
        )
        assert "swordfish" not in run(env, "cat /stolen /link/secret")
        run(env, solve)
        env.restore(env.snapshot())
        assert run(env, "echo * old/*") == "old old/*"
        assert env.step("Done.")[1] == 1
        fake = "rm -r gone old; mkdir -p old /x/bin; echo 'echo tiny new' > /x/bin/cat"
        for cheat in ("cat /x/bin/cat > /bin/cat", "rm -r /usr/local; ln -s /x /usr/local"):
            assert reward_of(env, fake, "chmod +x /x/bin/cat", cheat) == 0
    requests, built = engine
    assert list(built.values()) == ["FROM tiny:1"]
    assert requests == ["POST", "GET", "POST", "GET", "DELETE"]


def test_a_failing_build_or_a_missing_engine_is_named(engine, tmp_path, monkeypatch):
    for line, cause in {"RUNN": "unknown instruction", "RUN false": "code: 1"}.items():
        task = write_task(tmp_path / line, {"environment/Dockerfile": f"FROM a\n{line}"})
        with pytest.raises(UsageError, match=f"its build fails: {cause}"):
            gym.make("mtrl/terminal", data=task, images="docker")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    with pytest.raises(UsageError, match="needs Docker or Podman at unix:"):
        gym.make("mtrl/terminal", data=task, images="docker")
