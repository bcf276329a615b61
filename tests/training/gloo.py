"""Ranks on gloo, forked from the test and talking over loopback."""

import multiprocessing
import os
import socket
import sys
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist
from loguru import logger

HOST = "127.0.0.1"


def _run_rank(job, rank, count, listener, timeout, sending):
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    port, limit = listener.getsockname()[1], timedelta(seconds=timeout)
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, MASTER_ADDR=HOST, MASTER_PORT=str(port))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    os.environ.update(LOCAL_WORLD_SIZE=str(count), OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    served = {"master_listen_fd": listener.detach()} if rank == 0 else {}
    listener.close()
    if torch.__version__ < "2.6":  # Its default server cannot take a socket that is open.
        served["use_libuv"] = False
    store = dist.TCPStore(HOST, port, count, rank == 0, timedelta(seconds=120), **served)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=limit)
    if state := sys.modules.get("accelerate.state"):  # An earlier test's would be for one process.
        state.AcceleratorState._reset_state(reset_partial_state=True)
    logs = []
    logger.add(lambda message: logs.append(message.record["message"]), level="WARNING")
    try:
        sending.send((job(rank), logs))
    except Exception as error:
        traceback.print_exc()
        sending.send((error, logs))
    os._exit(0)


def on_ranks(job, count=2, timeout=60, with_logs=False):
    """What `job(rank)` returns or raises on each rank. Each ends as soon as its job does."""
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe(duplex=False) for _ in range(count)]
    with socket.create_server((HOST, 0)) as listener:
        ranks = [
            context.Process(target=_run_rank, args=(job, rank, count, listener, timeout, sending))
            for rank, (_, sending) in enumerate(pipes)
        ]
        for rank in ranks:
            rank.start()
    try:
        results = []
        for number, (receiving, _) in enumerate(pipes):
            assert receiving.poll(150), f"rank {number} hangs"
            results.append(receiving.recv())
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()
    return results if with_logs else [result for result, _ in results]
