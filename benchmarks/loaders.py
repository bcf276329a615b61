"""Images per second of captiondb and its peers, taking turns in one run.

python -m benchmarks.loaders COCO_ROOT LARGE_PHOTOS --peers PYTHON [--chart docs/speed.png]
"""

import json
import os
import statistics
import subprocess
import sys
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from benchmarks import workloads
from benchmarks.workloads import JOBS, WORKLOADS, Job

Speeds = dict[str, list[float]]  # for each tool, one per round


class Tool(NamedTuple):
    module: str
    function: str = "build"
    workloads: tuple[str, ...] = tuple(name for name, one in WORKLOADS.items() if not one.raw)

    def runs(self, job: Job) -> bool:
        asked = job.peers is None or self.module in ("ours", *job.peers)
        return asked and job.workload in self.workloads


TOOLS = {
    "captiondb Loader": Tool("ours", workloads=tuple(WORKLOADS)),
    "captiondb + DataLoader": Tool("ours", "Stock", tuple(WORKLOADS)),
    "FFCV": Tool("ffcv", workloads=tuple(WORKLOADS)),
    "DALI on the CPU": Tool("dali"),
    "LitData": Tool("litdata"),
    "WebDataset": Tool("webdataset"),
    "Files + torchvision": Tool("files"),
    "VirTex-style LMDB": Tool("virtex", workloads=("raw",)),  # It only stores pixels.
}


def _epoch(process: "subprocess.Popen[str]", expected: int) -> float:
    print(file=process.stdin, flush=True)
    answer = process.stdout.readline().split()
    if not answer or int(answer[0]) != expected:
        raise SystemExit(f"{process.args} answered {answer}, not {expected} images. See its log.")
    return expected / float(answer[1])


def measure(name: str, folder: Path, arguments: Namespace) -> Speeds:
    """After an epoch to warm up, the tools take turns, so that a slow minute hits them alike."""
    workload, processes = WORKLOADS[JOBS[name].workload], {}
    tools = {title: (TOOLS[title], []) for title in arguments.tools}
    if arguments.baseline:
        ours = {title: tool for title, (tool, _) in tools.items() if tool.module == "ours"}
        tools |= {
            f"{title}, baseline": (tool, [arguments.baseline]) for title, tool in ours.items()
        }
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log.txt").open("w"))
        for title, (tool, checkout) in tools.items():
            if not tool.runs(JOBS[name]):
                continue
            python = sys.executable if tool.module == "ours" else arguments.peers
            command = [python, "-m", "benchmarks.contenders", *tool[:2], folder, name, *checkout]
            processes[title] = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True
            )
            stack.callback(processes[title].wait)
            stack.callback(processes[title].terminate)
            _epoch(processes[title], workload.count)
        os.sync()
        speeds: Speeds = {title: [] for title in processes}
        for _ in range(arguments.rounds):
            for title, process in processes.items():
                speeds[title].append(_epoch(process, workload.count))
    return speeds


def _print(title: str, speeds: Speeds) -> None:
    peers = [tool for tool in speeds if not tool.startswith("captiondb")]
    fastest = max(peers, key=lambda tool: statistics.median(speeds[tool]), default=None)
    against = [tool for tool in dict.fromkeys(["FFCV", fastest]) if tool in speeds]
    print(f"\n{title}\n{'':34}images/s" + "".join(f"   {f'against {t}':28}" for t in against))
    for tool, values in speeds.items():
        line = f"{tool:34}{statistics.median(values):8,.0f}"
        for peer in against:
            ratios = [ours / theirs for ours, theirs in zip(values, speeds[peer], strict=True)]
            cell = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            line += f"   {cell:28}"
        print(line.rstrip(), flush=True)


def main() -> None:
    parser = workloads.argument_parser(__doc__)
    parser.add_argument("--peers", required=True, help="The Python that has the peers installed.")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--baseline", help="A checkout of another version, to take turns too.")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="Draw the results into this picture.")
    arguments = parser.parse_args()

    results = {}
    for name in arguments.jobs:
        folder, title = workloads.prepared(JOBS[name].workload, arguments), JOBS[name].title
        results[title] = measure(name, folder, arguments)
        _print(title, results[title])
    (arguments.work / "loaders.json").write_text(json.dumps(results))
    if arguments.chart:
        from benchmarks.chart import draw

        draw(results, arguments.chart)


if __name__ == "__main__":
    main()
