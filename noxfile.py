"""Each session builds its own environment under .envs and removes it afterwards, unless run with -r."""

import contextlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import nox

nox.options.envdir = ".envs"
nox.options.default_venv_backend = "uv"
nox.options.sessions = ["tests"]

PYTHON = "3.11"
REQUIREMENTS = Path("tests/requirements")
_TABLE = Path("vllm_lora_compat/engine/releases.py").read_text()
RELEASES = re.findall(r'"([\d.]+)"', re.findall(r"^TESTED = \((.*?)\)", _TABLE, re.S | re.M)[0])
NEWEST = RELEASES[-1]
FOUNDING = ["0.5.4", "0.6.5", "0.7.2"]
# Without bytecode files, every engine process would compile torch and vLLM again.
ENVIRONMENT = {"PYTHONDONTWRITEBYTECODE": None, "OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@contextlib.contextmanager
def environment(session: nox.Session, name: str, *requirements: str) -> Iterator[Path]:
    """Yields the folder of the environment's programs."""
    path = Path(".envs", name).resolve()
    try:
        session.run("uv", "venv", "--quiet", "--allow-existing", "--python", PYTHON, path, external=True)
        session.run("uv", "pip", "install", "--quiet", "--python", path, *requirements, external=True)
        yield path / "bin"
    finally:
        if not session._runner.global_config.reuse_existing_virtualenvs:
            shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def engine(session: nox.Session, release: str, *extra: str) -> Iterator[Path]:
    pinned = ("-r", f"{REQUIREMENTS}/{release}.txt", "-r", f"{REQUIREMENTS}/common.txt")
    overrides = ("--override", f"{REQUIREMENTS}/overrides.txt")
    with environment(session, f"vllm-{release}", *pinned, *overrides, "-e", ".", *extra) as programs:
        session.run(programs / "vllm-lora-compat", "patch", "apply", external=True)
        yield programs


def pytest(session: nox.Session, release: str, *arguments: str) -> None:
    with engine(session, release) as programs:
        session.run(programs / "python", "-m", "pytest", "-q", *arguments, env=ENVIRONMENT, external=True)


@nox.session(python=False)
def lint(session: nox.Session) -> None:
    """ruff, mypy and import-linter."""
    with engine(session, NEWEST, "ruff", "mypy", "import-linter") as programs:
        for tool, *arguments in (
            ("ruff", "check"),
            ("ruff", "format", "--check"),
            ("mypy",),
            ("lint-imports",),
        ):
            session.run(programs / tool, *arguments, external=True)


@nox.session(python=False)
def tests(session: nox.Session) -> None:
    """The newest release, and the founding failures on the releases where they were reported."""
    pytest(session, NEWEST, "-m", "not slow", "--numprocesses", "2", "--dist", "loadfile", *session.posargs)
    for release in FOUNDING if not session.posargs else []:
        # One at a time: two 0.5.4 servers that start together pick the same port for their engines.
        pytest(session, release, "tests/engine/test_founding.py")


@nox.session(python=False)
@nox.parametrize("release", RELEASES, ids=RELEASES)
def matrix(session: nox.Session, release: str) -> None:
    """Every engine test, on each tested release."""
    pytest(
        session, release, "--numprocesses", "2", "--dist", "loadfile", *(session.posargs or ["tests/engine"])
    )


@nox.session(python=False)
def demo(session: nox.Session) -> None:
    """Extracts two adapters with mergekit, and compares stock vLLM, the plugin and PEFT on them."""
    # mergekit pins packages that vLLM also needs, so it has an environment of its own.
    with (
        environment(session, "mergekit", "-r", f"{REQUIREMENTS}/mergekit.txt") as mergekit,
        engine(session, NEWEST) as programs,
    ):
        command = (programs / "python", "-m", "demo.side_by_side", mergekit / "mergekit-extract-lora")
        session.run(*command, env=ENVIRONMENT | {"OMP_NUM_THREADS": None}, external=True)
