"""Hosts for tests: Linux namespaces on a private network that has no route out.

Each host has its own network, processes, mounts, name and HOME. It is held open by a shell that reads a pipe from the
test, so everything on it ends with the test, however that ends. No privileges are needed.
"""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

SUBNET = "10.77.0"
HOLD = ("bash", "-c", "echo ready; read")
# `ip` lives in sbin on some systems.
PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"


def _hold(*command):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    holder = subprocess.Popen([*command, *HOLD], **pipes, text=True)
    if not holder.stdout.readline():
        pytest.skip(f"namespaces cannot be made here: {holder.communicate()[1].strip()}")
    return holder


def _check(*command):
    subprocess.run([*map(str, command)], check=True, env={"PATH": PATH})


class Host:
    def __init__(self, hub, name, number, home):
        self.name, self.address, self.home = name, f"{SUBNET}.{number}", home
        self._hub, self._link, self._started = hub, f"link{number}", []
        self._holder = _hold(*hub, "unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc")
        [first] = Path(f"/proc/{self._holder.pid}/task/{self._holder.pid}/children").read_text().split()
        self.enter = ("nsenter", "-t", first, "--preserve-credentials", "-U", "-n", "-u", "-p", "-m")
        home.mkdir(parents=True)
        _check(*hub, "ip", "link", "add", self._link, "type", "veth", "peer", "name", "eth0", "netns", first)
        _check(*hub, "ip", "link", "set", self._link, "master", "bridge0", "up")
        up = f"ip link set lo up && ip addr add {self.address}/24 dev eth0 && ip link set eth0 up && hostname {name}"
        _check(*self.enter, "sh", "-c", up)
        # It knows its own name, and asks nobody for another.
        names = {"hosts": f"127.0.0.1 localhost\n{self.address} {name}\n", "resolv.conf": "nameserver 127.0.0.1\n"}
        for file, text in names.items():
            (own := home.with_name(f"{name}.{file}")).write_text(text)
            if Path("/etc", file).exists():
                _check(*self.enter, "mount", "--bind", own, Path("/etc", file))

    def start(self, *command, env=None, **options):
        """Like Popen, in the host's home. `env` adds to the test's environment, from which proxies are dropped."""
        inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        env = inherited | {"HOME": self.home, "PATH": PATH} | (env or {})
        line = [*self.enter, "env", "-C", options.pop("cwd", self.home), *command]
        process = subprocess.Popen(
            [*map(str, line)], env={name: str(value) for name, value in env.items()}, text=True, **options
        )
        self._started.append(process)
        return process

    def run(self, *command, timeout=600, **options):
        """Like subprocess.run, with stdout captured."""
        process = self.start(*command, **{"stdout": subprocess.PIPE} | options)
        output, errors = process.communicate(timeout=timeout)
        return subprocess.CompletedProcess(command, process.returncode, output, errors)

    def processes(self):
        """All that runs on this host, with the ids that it has outside."""
        roots = [psutil.Process(each.pid) for each in (self._holder, *self._started) if each.poll() is None]
        return [process for root in roots for process in root.children(recursive=True)]

    def tries_to_leave(self):
        """How often something on this host has asked for an address outside its network."""
        lines = self.run("cat", "/proc/net/snmp").stdout.splitlines()
        return int(dict(zip(lines[0].split(), lines[1].split(), strict=True))["OutNoRoutes"])

    def hide(self, folder):
        """From now on this host sees an empty folder of its own there."""
        _check(*self.enter, "mount", "-t", "tmpfs", "tmpfs", folder)

    def cut(self):
        """Take its network link down. Its processes keep running."""
        _check(*self._hub, "ip", "link", "set", self._link, "down")

    def reconnect(self):
        _check(*self._hub, "ip", "link", "set", self._link, "up")

    def shut_down(self):
        if self._holder.returncode is None:
            self._holder.communicate()
            for process in self._started:
                with process:
                    process.kill()


@contextlib.contextmanager
def network(folder):
    """Yields a function that makes a Host from a name. Skips the test where namespaces cannot be made."""
    if missing := [tool for tool in ("ip", "unshare", "nsenter") if not shutil.which(tool, path=PATH)]:
        pytest.skip(f"{missing[0]} is not installed")
    holder, hosts = _hold("unshare", "--user", "--map-root-user", "--net"), []
    hub = ("nsenter", "-t", str(holder.pid), "--preserve-credentials", "-U", "-n")

    def add_host(name):
        hosts.append(Host(hub, name, len(hosts) + 1, Path(folder) / name))
        return hosts[-1]

    try:
        _check(*hub, "sh", "-c", "ip link add bridge0 type bridge && ip link set bridge0 up")
        yield add_host
    finally:
        for host in hosts:
            host.shut_down()
        holder.communicate()
