"""Compiles generated source once, and keeps the machine code in the user's cache folder."""

import hashlib
import importlib.util
import os
import sys
import tempfile
from functools import cache
from pathlib import Path
from types import ModuleType

from filelock import FileLock
from platformdirs import user_cache_path

# Numba's own cache does not notice a change in what a kernel imports.
_IMPORTED = (Path(__file__).with_name("simd.py"), Path(__file__).parents[1] / "hashing.py")


def compiled(source: str) -> ModuleType:
    """The module with this source, whose Numba functions must have signatures, so as to compile on import."""
    digest = hashlib.sha256(source.encode() + b"".join(path.read_bytes() for path in _IMPORTED))
    name = f"hpctensor_kernel_{digest.hexdigest()[:20]}"
    path = _folder() / f"{name}.py"
    # Numba's cache has no lock. The first process compiles; the others wait, then load.
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            draft = path.with_suffix(f".{os.getpid()}")
            draft.write_text(source)
            draft.replace(path)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return module


def cache_folder() -> Path:
    return Path(os.environ.get("HPCTENSOR_CACHE") or user_cache_path("hpctensor")).absolute()


@cache
def _folder() -> Path:
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        # Compute nodes often mount the home folder read-only.
        return Path(_scratch().name)
    return folder


@cache
def _scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="hpctensor-")
