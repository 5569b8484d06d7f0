"""The Python files of released wheels, fetched with pip and kept under .envs."""

import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from packaging.version import Version

CACHE = Path(__file__).parents[2] / ".envs" / "sources"
# Source files are the same for every Python and platform, so one wheel stands for them all.
WHEEL = ["--only-binary", ":all:", "--python-version", "3.11", "--ignore-requires-python"]
WHEEL += [f"--platform=manylinux{tag}_x86_64" for tag in ("1", "2014", *(f"_2_{n}" for n in range(17, 45)))]


def _pip(*arguments):
    result = subprocess.run([sys.executable, "-m", "pip", *arguments], capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(result.stderr)
    return result.stdout


def published(distribution, oldest):
    listed = re.search(r"Available versions: (.*)", _pip("index", "versions", distribution, *WHEEL))[1]
    return sorted(version for version in map(Version, listed.split(", ")) if version >= oldest)


def source_of(distribution, version):
    """The folder that holds the wheel's package."""
    folder = CACHE / f"{distribution}-{version}"
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            wanted = f"{distribution}==={version}"
            _pip("download", "--no-deps", "--no-cache-dir", "--dest", scratch, *WHEEL, wanted)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                wheel.extractall(Path(scratch, "source"), [n for n in wheel.namelist() if n.endswith(".py")])
            Path(scratch, "source").rename(folder)
    return folder
