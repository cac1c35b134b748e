"""Invalidation of Numba's disk cache when a kernel's source or its dependencies change."""

import hashlib
import re
import sys
from contextlib import suppress
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

DIGEST_SIZE_BYTES = 8
# Parsing each module with `ast` would slow down start-up. Kernels can use only eager, top-level imports.
FROM_IMPORT_PATTERN = re.compile(r"^from ([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)
PLAIN_IMPORT_PATTERN = re.compile(r"^import ([\w.]+)", re.MULTILINE)


class ModuleSource(NamedTuple):
    digest: bytes
    imported_names: frozenset[str]  # absolute; includes `module.name` for each `from module import name`


@cache
def compute_source_digest(module_name: str) -> str:
    """Hash the source of a loaded module and of its transitive imports from its top-level package and `detectors`."""
    package_names = {module_name.partition(".")[0], "detectors"}
    digests: dict[str, bytes] = {}
    pending_names = [module_name]
    while pending_names:
        name = pending_names.pop()
        if name not in digests and name.partition(".")[0] in package_names and name in sys.modules:
            source = _read_module_source(name)
            digests[name] = source.digest
            pending_names.extend(source.imported_names)
    return hashlib.blake2b(b"".join(sorted(digests.values())), digest_size=DIGEST_SIZE_BYTES).hexdigest()


def delete_stale_cache_files(cache_directory: Path, kernel_name: str, source_digest: str) -> None:
    """Delete the index and data files that `kernel_name` (`module.function`) has for other source digests."""
    with suppress(OSError):  # stale files are never loaded, so a failure only wastes disk space
        for path in cache_directory.glob(f"{kernel_name}.*.nb[ic]"):
            if source_digest not in path.name:
                path.unlink(missing_ok=True)


@cache
def _read_module_source(module_name: str) -> ModuleSource:
    module = sys.modules[module_name]
    source_path = getattr(module, "__file__", None)  # None for a namespace package
    content = Path(source_path).read_bytes() if source_path else b""
    text = content.decode(errors="replace")
    imported_names = set(PLAIN_IMPORT_PATTERN.findall(text))
    for parent_name, member_list in FROM_IMPORT_PATTERN.findall(text):
        absolute_name = resolve_name(parent_name, module.__spec__.parent if module.__spec__ else None)
        imported_names.add(absolute_name)
        imported_names.update(f"{absolute_name}.{member}" for member in re.findall(r"\w+", member_list))
    return ModuleSource(hashlib.blake2b(content).digest(), frozenset(imported_names))
