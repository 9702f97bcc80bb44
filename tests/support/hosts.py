"""Test hosts: namespaces with a network, a name, mounts and processes of their own."""

import ctypes
import itertools
import os
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.forked import PATIENCE, until

SOFTEXPOSURE = [sys.executable, "-m", "launcher"]
ADDRESSES = {"one": "192.0.2.1", "two": "192.0.2.2"}


class Program:
    """A command that runs on a host, with its output in a file."""

    def __init__(self, command, log, variables):
        self.log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=os.environ | variables
            )

    def output(self):
        return self.log.read_text()

    def wait_for(self, pattern):
        until(lambda: re.search(pattern, self.output()) or self.process.poll() is not None, self.output)
        found = re.search(pattern, self.output())
        assert found, self.output()
        return found

    def wait(self):
        until(lambda: self.process.poll() is not None, self.output)
        return self.process.returncode

    def signal(self, number):
        psutil.Process(self.process.pid).children()[0].send_signal(number)  # Past nsenter.


class Host:
    def __init__(self, name, folder):
        self.name, self.address, self.folder = name, ADDRESSES[name], folder
        self.programs, self.numbers, self.variables = [], itertools.count(), {"OMP_NUM_THREADS": "1"}
        # All of the host's processes die with the first, which ends when its input does.
        first = ["bash", "-c", "echo; cat"]
        self.holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child", *first],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.holder.stdout.readline()
        self.pid = psutil.Process(self.holder.pid).children()[0].pid
        self.run("hostname", name)
        self.run("ip", "link", "set", "lo", "up")
        for file in ("hosts", "nsswitch.conf"):
            self.run("mount", "--bind", folder / file, f"/etc/{file}")

    def command(self, *words):
        return [
            "nsenter",
            f"--target={self.pid}",
            "-n",
            "-u",
            "-p",
            "-m",
            f"--wdns={self.folder}",
            *map(str, words),
        ]

    def run(self, *words):
        done = subprocess.run(
            self.command(*words),
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            env=os.environ | self.variables,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self, *words):
        log = self.folder / f"{self.name}-{next(self.numbers)}.log"
        self.programs.append(Program(self.command(*words), log, self.variables))
        return self.programs[-1]

    def processes(self, pattern=""):
        """The live ones whose command line matches."""
        found, own = [], Path(f"/proc/{self.pid}/ns/pid").readlink()
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                here = Path(f"/proc/{process.pid}/ns/pid").readlink() == own
                if here and (words := process.cmdline()) and re.search(pattern, " ".join(words)):
                    found.append(process)
        return found

    def listening(self, but="^$"):
        """The addresses that have a listener, leaving out the lines of `ss` that match `but`."""
        lines = [line for line in self.run("ss", "-Hltnp").splitlines() if not re.search(but, line)]
        return {line.split()[3].rpartition(":")[0].strip("[]").removeprefix("::ffff:") for line in lines}

    def die(self):
        self.holder.stdin.close()
        for program in self.programs:
            program.process.wait()
        self.holder.wait()
        self.holder.stdout.close()


@contextmanager
def two_hosts(folder):
    names = "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
    (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
    with ExitStack() as stack:
        pair = []
        for name in ADDRESSES:
            pair.append(Host(name, folder))
            stack.callback(pair[-1].die)
        ends = [["name", "wire", "netns", str(host.pid)] for host in pair]
        subprocess.run(["ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1]], check=True)
        for host in pair:
            host.run("ip", "address", "add", f"{host.address}/24", "dev", "wire")
            host.run("ip", "link", "set", "wire", "up")
            # It leads nowhere, and is there to tempt Ray.
            host.run("ip", "route", "add", "default", "via", "192.0.2.254")
        yield pair


def enter_network(pids, rank):
    """Move a forked rank into its host's network."""
    with Path(f"/proc/{pids[rank]}/ns/net").open() as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    del os.environ["GLOO_SOCKET_IFNAME"]
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
