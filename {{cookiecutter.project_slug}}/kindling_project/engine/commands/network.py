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
    # Gloo listens on the address of the host's name. Many systems map that to 127.0.1.1.
    if "GLOO_SOCKET_IFNAME" not in os.environ and not _outside_address(socket.gethostname()):
        seen = (store.get(f"master/{other}").decode() for other in range(world_size))
        if (master := next(filter(None, seen), None)) and (name := interface_towards(master)):
            os.environ["GLOO_SOCKET_IFNAME"] = name
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=TIMEOUT)


def interface_towards(address: str) -> str | None:
    """Connecting a datagram socket sends nothing. It only asks the system for its route."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect((address, int(os.environ["MASTER_PORT"])))
        own = route.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, found in interfaces if any(a.address == own for a in found)), None)


def _outside_address(host: str) -> str | None:
    """None for a name that does not resolve, or that resolves to this machine's loopback."""
    try:
        address = str(socket.getaddrinfo(host, None)[0][4][0])
    except OSError:
        return None
    return None if ipaddress.ip_address(address).is_loopback else address
