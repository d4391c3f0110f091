"""Who is behind a request to a server on loopback: which site's page, and which user of this machine."""

import ipaddress
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

LOOPBACK = "127.0.0.1"
Address = tuple[str, int]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def why_foreign(headers: Mapping[str, str]) -> str | None:
    """A browser sends requests on any page's behalf, by DNS rebinding or across sites."""
    host = headers.get("host", "")
    if not is_loopback(re.sub(r":\d+$", "", host).strip("[]")):
        return "This server answers only to localhost."
    if headers.get("origin", f"http://{host}") != f"http://{host}":
        return "This server does not answer the pages of other sites."
    return None


def is_own_connection(client: Address, server: Address) -> bool:
    """Whether this process's user holds the client's end of a connection to 127.0.0.1."""
    if sys.platform != "linux":
        search = ["lsof", "-nPFn", "-a", f"-u{os.geteuid()}", f"-iTCP:{client[1]}"]
        found = subprocess.run(search, capture_output=True, text=True).stdout.split()
        return "n{}:{}->{}:{}".format(*client, *server) in found
    for table, prefix in (("tcp", b""), ("tcp6", bytes(10) + b"\xff\xff")):  # Java connects through IPv6 sockets
        path, ends = Path("/proc/net", table), [_as_listed(prefix, *end) for end in (client, server)]
        for row in map(str.split, path.read_text().splitlines() if path.exists() else ()):
            if row[1:3] == ends and row[9] != "0":  # a closed socket has no inode, and is listed as root's
                return int(row[7]) == os.geteuid()
    return False


def _as_listed(prefix: bytes, host: str, port: int) -> str:
    words = memoryview(prefix + ipaddress.IPv4Address(host).packed).cast("I")
    return "".join(f"{word:08X}" for word in words) + f":{port:04X}"
