"""Installs the programs that the tests need, once, into a cache."""

import asyncio
import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedbus"


@contextmanager
def installing(name: str) -> Iterator[tuple[Path, bool]]:
    """Yields a folder in the cache and whether it still has to be filled. Safe across processes."""
    CACHE.mkdir(parents=True, exist_ok=True)
    done = CACHE / f"{name}.installed"
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield CACHE / name, not done.exists()
        done.touch()


def conda_forge(name: str, *packages: str) -> Path:
    """Install packages into a cached environment, and return its `bin`."""
    with installing(name) as (folder, is_missing):
        if is_missing:
            command = [_micromamba(), "create", "-y", "-q", "-p", str(folder), "-c", "conda-forge", *packages]
            subprocess.run(command, check=True)
    return folder / "bin"


def debian(name: str, *packages: str) -> Path:
    """Unpack packages, and those they need that the machine lacks, into the cache. Returns what stands for `/`."""
    with installing(name) as (folder, is_missing):
        if is_missing:
            with tempfile.TemporaryDirectory() as scratch:
                Path(scratch, "lists").mkdir()
                # Lists of our own need no root and are never stale. The machine's hooks would update its own caches.
                (settings := Path(scratch, "apt.conf")).write_text(
                    f'Dir::State::Lists "{scratch}/lists"; Dir::Cache "{scratch}"; Dir::Cache::Archives "{scratch}";\n'
                    'Debug::NoLocking "true"; Acquire::Retries "3";\n#clear APT::Update;\n#clear DPkg;\n'
                )
                apt = ["apt-get", "-qq", "-c", str(settings)]
                subprocess.run([*apt, "update"], check=True)
                fetch = ["install", "--download-only", "--reinstall", "--no-install-recommends"]
                subprocess.run([*apt, *fetch, *packages], check=True)
                for package in Path(scratch).glob("*.deb"):
                    subprocess.run(["dpkg-deb", "--extract", package, folder], check=True)
    return folder


@cache
def java_variables() -> dict[str, str]:
    """Under which `java` and `mvn` are found. The machine's own are used if it has both."""
    if shutil.which("java") and shutil.which("mvn"):
        return {"PATH": os.environ["PATH"]}
    folder = conda_forge("java", "openjdk=17", "maven")
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}", "JAVA_HOME": str(folder.parent / "lib" / "jvm")}


def _micromamba() -> str:
    if found := shutil.which("micromamba"):
        return found
    with installing("micromamba") as (folder, is_missing):
        if is_missing:
            import rattler

            machine = rattler.VirtualPackage.detect()
            packages = asyncio.run(rattler.solve(["conda-forge"], ["micromamba"], virtual_packages=machine))
            asyncio.run(rattler.install(packages, folder, show_progress=False))
    return str(folder / "bin" / "micromamba")
