"""Keeps child processes from listening on every interface.

Ray's servers bind the wildcard address, whichever address their node is given, and no setting changes
that. So a small library, compiled on the spot and preloaded, puts one address in the wildcard's place.
"""

import ipaddress
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dist_train.runtime.environment import environment
from sharding.errors import UserError

SOURCE = Path(__file__).with_name("binding.c")


@contextmanager
def only(address: str, unless: bool = False) -> Iterator[None]:
    """Processes that are started in the block listen on `address` or on loopback, and nowhere else."""
    # On loopback, Ray keeps to it by itself.
    if unless or ipaddress.ip_address(address).is_loopback:
        yield
        return
    compiler = shutil.which("cc") or shutil.which("gcc")
    remedy = "or pass --all-interfaces to rely on the token and your firewall."
    if ":" in address or not compiler:
        need = "an IPv4 address. Give one" if compiler else "a C compiler. Put cc on the PATH"
        raise UserError(f"Keeping Ray to {address} takes {need}, {remedy}")
    # LD_PRELOAD cannot hold a path with a space or a colon.
    parent = "/tmp" if {" ", ":"} & set(tempfile.gettempdir()) else None
    with tempfile.TemporaryDirectory(prefix="softexposure-", dir=parent) as folder:
        library, own = Path(folder, "binding.so"), f"-DOWN={int(ipaddress.IPv4Address(address))}u"
        command = [compiler, "-shared", "-fPIC", own, "-o", str(library), str(SOURCE)]
        built = subprocess.run(command, text=True, capture_output=True)
        if built.returncode or os.statvfs(folder).f_flag & os.ST_NOEXEC:
            raise UserError(
                f"Cannot build a library in {folder} with {compiler}. Check the C library's headers and that "
                f"TMPDIR allows programs, {remedy}"
            )
        with environment(LD_PRELOAD=f"{library} {os.environ.get('LD_PRELOAD', '')}".strip()):
            yield
