"""Compilation on a second core. Numba compiles one kernel at a time in a process."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numba.core import event


class _ProcessStarter(event.Listener):  # type: ignore[misc]
    def __init__(self, module_name: str) -> None:
        self._command = (sys.executable, "-P", "-m", module_name)
        self.process: subprocess.Popen[bytes] | None = None

    def on_start(self, compile_event: Any) -> None:
        if self.process is None and (os.process_cpu_count() or 1) > 1:
            null = subprocess.DEVNULL
            self.process = subprocess.Popen(self._command, stdin=null, stdout=null, stderr=null)

    def on_end(self, compile_event: Any) -> None:
        pass


@contextmanager
def compile_in_background(module_name: str) -> Iterator[None]:
    """If the block has to compile a kernel, also run `module_name` in a process, until the block ends at the latest.

    That module should call kernels which the block needs later: the block then finds them in the disk cache.
    """
    starter = _ProcessStarter(module_name)
    try:
        with event.install_listener("numba:compile", starter):
            yield
    finally:
        if starter.process:
            starter.process.kill()
            starter.process.wait()
