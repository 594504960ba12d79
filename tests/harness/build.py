"""The real template over the debug binaries, in the place of a slow `sam build`."""

import fcntl
import hashlib
import re
import shutil
import subprocess
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.tools import DEBUG, ROOT, TOOLS

CACHE = TOOLS / "archives"
CODE_URI = re.compile(r"(?<=CodeUri: )functions/(\w+)")


def debug_template(directory: Path, source: Path = ROOT / "template.yaml") -> Path:
    """Write a template to `directory`, with each CodeUri at an archive of its binary."""
    directory.mkdir()
    shutil.copy(ROOT / "samconfig.toml", directory)
    shutil.copytree(ROOT / "templates", directory / "templates")
    template = source.read_text()
    functions = CODE_URI.findall(template)
    CACHE.mkdir(exist_ok=True)
    with (CACHE / "lock").open("w") as lock, ThreadPoolExecutor() as pool:
        # One worker makes the archives, and the others wait for them.
        fcntl.flock(lock, fcntl.LOCK_EX)
        for function, archive in zip(functions, pool.map(_archive, functions), strict=True):
            shutil.copy(archive, directory / f"{function}.zip")
    path = directory / "template.yaml"
    path.write_text(CODE_URI.sub(r"\1.zip", template))
    return path


def _archive(function: str) -> Path:
    binary = DEBUG / f"keywell-{function}"
    if not binary.exists():
        raise FileNotFoundError(f"no {binary}: run `make build`")
    version = hashlib.sha256(f"{binary}{binary.stat().st_mtime_ns}".encode()).hexdigest()[:12]
    archive = CACHE / f"{function}-{version}.zip"
    if archive.exists():
        return archive
    for stale in CACHE.glob(f"{function}-*.zip"):
        stale.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        bootstrap, partial = Path(scratch, "bootstrap"), Path(scratch, "zip")
        subprocess.run(["strip", "-o", bootstrap, binary], check=True)
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as output:
            output.write(bootstrap, bootstrap.name)
        partial.rename(archive)
    return archive
