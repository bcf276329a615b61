"""torchrun with two ranks, listening on a free port of the loopback address only.

Its own rendezvous server would listen on every interface. It shares one that this process already
has on the same port. The modules named in PRELOAD are imported first, for forked ranks to inherit.
"""

import os
import socket
import sys
from importlib import import_module

from torch.distributed import TCPStore, run

HOST = "127.0.0.1"

if __name__ == "__main__":
    for _, name in socket.if_nameindex():
        if name in ("lo", "lo0"):
            os.environ["GLOO_SOCKET_IFNAME"] = name
    for module in os.environ.get("PRELOAD", "").split():
        import_module(module)
    listener = socket.create_server((HOST, 0))
    port = listener.getsockname()[1]
    server = TCPStore(
        HOST, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    addresses = [f"--master-addr={HOST}", f"--local-addr={HOST}", f"--master-port={port}"]
    run.main(["--nproc-per-node=2", *addresses, *sys.argv[1:]])
