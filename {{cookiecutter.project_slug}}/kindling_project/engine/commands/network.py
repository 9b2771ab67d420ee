"""Joins the ranks of a job, over a network interface by which they can reach each other."""

import datetime
import ipaddress
import os
import socket

import psutil
import torch.distributed as dist

TIMEOUT = datetime.timedelta(hours=1)


def join_ranks(backend: str) -> None:
    store, rank, world_size = next(dist.rendezvous("env://", timeout=TIMEOUT))
    # torchrun's store outlives a restart of its workers, so each attempt needs its own keys.
    store = dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    store.set(f"master/{rank}", _outside_address(os.environ["MASTER_ADDR"]) or "")
    # Gloo listens on the address of the host's name. Many systems map that to 127.0.1.1, which no
    # other node can reach. In that case, use the interface that leads to the master node.
    if "GLOO_SOCKET_IFNAME" not in os.environ and not _outside_address(socket.gethostname()):
        addresses = (store.get(f"master/{other}").decode() for other in range(world_size))
        master = next(filter(None, addresses), None)
        interface = interface_towards(master) if master else None
        if interface:
            os.environ["GLOO_SOCKET_IFNAME"] = interface
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=TIMEOUT)


def interface_towards(address: str) -> str | None:
    """Returns the name of the network interface through which this machine reaches `address`."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        # Connecting a datagram socket sends nothing. It only asks the system for its route.
        route.connect((address, int(os.environ["MASTER_PORT"])))
        local_address = route.getsockname()[0]
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == local_address for entry in entries):
            return name
    return None


def _outside_address(host: str) -> str | None:
    """Returns the host's IP address, or None if it has none or only a loopback address."""
    try:
        address = str(socket.getaddrinfo(host, None)[0][4][0])
    except OSError:
        return None
    return None if ipaddress.ip_address(address).is_loopback else address
