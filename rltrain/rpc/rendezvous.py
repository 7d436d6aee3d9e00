"""Where the members of a new process group find each other."""

import ipaddress
import os
import socket
import sys
from dataclasses import dataclass
from datetime import timedelta

from torch._C._distributed_c10d import FileStore, Store, TCPStore


@dataclass(frozen=True)
class Address:
    """How to reach a `Rendezvous`: by a TCP port or, on one machine, by a file."""

    host: str
    port: int = 0
    file: str | None = None

    def connect(self, timeout_s: float) -> Store:
        timeout = timedelta(seconds=timeout_s)
        if not self.file:
            return TCPStore(self.host, self.port, timeout=timeout)
        # The store opens its path anew for each call, and once more when it is destroyed. So this is never closed.
        store = FileStore(f"/proc/self/fd/{os.open(self.file, os.O_RDWR)}", -1)
        store.set_timeout(timeout)
        return store

    def own_host(self) -> str:
        """This machine's address on the way there."""
        with socket.socket(socket.getaddrinfo(self.host, 0)[0][0], socket.SOCK_DGRAM) as probe:
            probe.connect((self.host, self.port or 1))  # Sends nothing.
            return str(probe.getsockname()[0])


class Rendezvous:
    """The store through which the members of a new process group find each other. It closes with this object."""

    def __init__(self, host: str) -> None:
        if ipaddress.ip_address(host).is_loopback and sys.platform == "linux":
            # torch 2.14's TCP store would ask the name server about the loopback address, and warn if none answers.
            self._file = os.fdopen(os.memfd_create("rltrain-rendezvous"), "rb")
            self.address = Address(host, file=f"/proc/{os.getpid()}/fd/{self._file.fileno()}")
        else:
            # Left to itself, it would listen on every interface.
            server = socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0])
            self.address = Address(host, server.getsockname()[1])
            port, descriptor = self.address.port, server.detach()
            self._store = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor)
