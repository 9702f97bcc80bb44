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
from unittest.mock import patch

from sharding.errors import UserError

SOURCE = r"""
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Copies `address` to `own` with OWN as its host, and returns the IPv4 host that it had. */
static in_addr_t with_own(const struct sockaddr *address, socklen_t size, struct sockaddr_in6 *own) {
    struct sockaddr_in *four = (struct sockaddr_in *)own;
    in_addr_t old = INADDR_NONE;
    if (!address || size < sizeof *four) return old;
    memcpy(own, address, size < sizeof *own ? size : sizeof *own);
    if (address->sa_family == AF_INET) {
        old = ntohl(four->sin_addr.s_addr);
        four->sin_addr.s_addr = htonl(OWN);
    } else if (address->sa_family == AF_INET6) {
        if (IN6_IS_ADDR_UNSPECIFIED(&own->sin6_addr) || IN6_IS_ADDR_V4MAPPED(&own->sin6_addr))
            old = ntohl(own->sin6_addr.s6_addr32[3]);
        own->sin6_addr.s6_addr32[2] = htonl(0xffff);
        own->sin6_addr.s6_addr32[3] = htonl(OWN);
    }
    return old;
}

static int is_stream(int fd) {
    int type;
    socklen_t size = sizeof type;
    return !getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &size) && type == SOCK_STREAM;
}

static int is_free(const void *address, socklen_t size) {
    int fd = socket(((const struct sockaddr *)address)->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    int free = !syscall(SYS_bind, fd, address, size);
    close(fd);
    return free;
}

int bind(int fd, const struct sockaddr *address, socklen_t size) {
    struct sockaddr_in6 own;
    if (with_own(address, size, &own) == INADDR_ANY && is_stream(fd))
        return syscall(SYS_bind, fd, &own, size < sizeof own ? size : sizeof own);
    return syscall(SYS_bind, fd, address, size);
}

/* A client that looks for such a server on loopback is sent to where it now is. */
int connect(int fd, const struct sockaddr *address, socklen_t size) {
    struct sockaddr_in6 own;
    if (with_own(address, size, &own) == INADDR_LOOPBACK && is_stream(fd) && is_free(address, size))
        return syscall(SYS_connect, fd, &own, size < sizeof own ? size : sizeof own);
    return syscall(SYS_connect, fd, address, size);
}
"""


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
        command = [compiler, "-shared", "-fPIC", own, "-o", str(library), "-x", "c", "-"]
        built = subprocess.run(command, input=SOURCE, text=True, capture_output=True)
        if built.returncode or os.statvfs(folder).f_flag & os.ST_NOEXEC:
            raise UserError(
                f"Cannot build a library in {folder} with {compiler}. Check the C library's headers and that "
                f"TMPDIR allows programs, {remedy}"
            )
        with patch.dict(os.environ, LD_PRELOAD=f"{library} {os.environ.get('LD_PRELOAD', '')}".strip()):
            yield
