"""`python -m inference bench`: its flags, its tables and its JSON. No torch until it runs."""

import argparse
import json
import os
import platform
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from inference.checks import check_int
from inference.config import ATTENTIONS, KERNELS, QUANTIZATIONS, EngineConfig
from inference.errors import InvalidInput

WORKLOADS = {
    "throughput": "tokens/s at each number of requests, and the share of the limit",
    "first_block": "the time to the first block of a long prompt, new and cached",
    "cache": "what the host and storage tiers gain and cost",
    "modes": "greedy, sampled and editing requests side by side",
    "constraints": "a pass with schemas, log-probabilities or penalties, at the most requests",
    "full_load": "as many requests as may run, and a prompt of the whole context",
    "repeats": "how many greedy answers change with their neighbours",
    "profile": "where a pass's time goes, by kernel (GPU only)",
    "scheduling": "the host's time per pass at 256 requests, on the CPU",
    "bookkeeping": "whether the cache's own work grows with what it holds, on the CPU",
    "accuracy": "what FP8 changes in the starter's predictions",
    "schemas": "the starter's tokens a pass on typical JSON schemas",
    "speculation": "the passes and the time that drafts save the starter",
    "drafts": "what three drafts add to a pass, and the most that they can lose",
}
MODEL_FREE = {"scheduling", "bookkeeping", "accuracy", "schemas", "speculation"}
ENGINE_FLAGS = (
    *("device", "weight_dtype", "kv_dtype"),
    *("kernels", "attention", "deterministic", "max_drafts"),
)
GPU_MODELS = ["LLaDA2.0-mini", "SDAR-8B-Chat"]
SHAPE_NAMES = sorted(path.stem for path in Path(__file__).parent.glob("shapes/*.json"))
Rows = list[dict[str, Any]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shapes = ", ".join(SHAPE_NAMES)
    add = parser.add_argument
    add(
        "--model",
        nargs="+",
        help=f"a folder, a hub id, starter, or a shape to fill with random weights ({shapes}); "
        f"by default {' and '.join(GPU_MODELS)} on a GPU, and tiny on a CPU",
    )
    add(
        "--workloads",
        nargs="+",
        choices=WORKLOADS,
        default=list(WORKLOADS)[:3],
        metavar="NAME",
        help="; ".join(f"{name}: {text}" for name, text in WORKLOADS.items())
        + ". By default the first three",
    )
    add("--requests", nargs="+", type=int, help="numbers of requests to submit together")
    add("--prompt-tokens", type=int, help="the length of those requests' prompts")
    add("--rounds", type=int, help="how often to submit them; on a GPU, by default at least 3")
    add("--small", action="store_true", help="short workloads; the default on a CPU")
    add("--device", default="auto")
    add("--weight-dtype", choices=QUANTIZATIONS, default="auto")
    add("--kv-dtype", choices=QUANTIZATIONS, default="auto")
    add("--kernels", choices=KERNELS, default="auto")
    add("--attention", choices=ATTENTIONS, default="auto")
    add("--deterministic", action="store_true")
    add(
        "--max-drafts",
        type=int,
        default=0,
        help="0 by default, since what drafts save on random weights says nothing of a real model",
    )
    add("--checkpoint-dir", type=Path, help="write random weights here, and load them from there")
    add(
        "--storage-dir",
        type=Path,
        help="a folder on the disk that the cache's workloads should use",
    )
    add("--json", type=Path, help="write the JSON to this file instead of after the tables")


def run(args: argparse.Namespace) -> int:
    for count in args.requests or ():
        check_int("requests", count, 1, 4096)
    check_int("prompt_tokens", args.prompt_tokens, 4)
    check_int("rounds", args.rounds, 1)
    if args.json and not args.json.parent.is_dir():
        raise InvalidInput("json", f"there is no folder {args.json.parent}")
    report: dict[str, dict[str, Rows]] = {}
    try:
        for subject, workload, rows in _measure(args):
            report.setdefault(subject, {})[workload] = rows
            if not workload.endswith("_details"):
                print(f"{subject}: {workload}\n{format_table(rows)}\n", flush=True)
    finally:  # what was measured before a failure is kept
        if report:
            text = json.dumps(report, indent=2) + "\n"
            (args.json.write_text if args.json else sys.stdout.write)(text)
    return 0


def _measure(args: argparse.Namespace) -> Iterator[tuple[str, str, Rows]]:
    import torch

    from inference.bench import suite
    from inference.bench.accuracy import measure_accuracy
    from inference.bench.bookkeeping import measure_bookkeeping, measure_folder
    from inference.bench.constraints import measure_schemas
    from inference.bench.limit import measure_ceilings
    from inference.bench.scheduling import measure_scheduling
    from inference.bench.speculation import measure_saving
    from inference.execution.loader import choose_device

    settings = {name: getattr(args, name) for name in ENGINE_FLAGS}
    base = EngineConfig(model="tiny", **settings)
    device = choose_device(base.device)
    on_gpu = device.type == "cuda"
    if "profile" in args.workloads and not on_gpu:
        raise InvalidInput("workloads", "profile needs a GPU")
    small = args.small or not on_gpu
    sizes = suite.SMALL if small else suite.FULL
    sizes = replace(
        sizes,
        requests=tuple(args.requests or sizes.requests),
        prompt_tokens=args.prompt_tokens or sizes.prompt_tokens,
        rounds=args.rounds,
    )

    ceilings = measure_ceilings(device, torch.bfloat16 if on_gpu else torch.float32)
    machine = {
        "device": torch.cuda.get_device_name(device) if on_gpu else platform.machine(),
        "cores": os.cpu_count(),
        "torch": str(torch.__version__),
        "copy_gb_per_s": ceilings.bytes_per_s / 1e9,
        "tflops": ceilings.flops / 1e12,
    }
    yield "machine", "ceilings", [machine]
    yield "machine", "settings_details", [asdict(sizes) | settings]

    if set(args.workloads) - MODEL_FREE:
        for name in args.model or (GPU_MODELS if on_gpu else ["tiny"]):
            config = replace(base, model=name)
            model = suite.open_model(config, args.checkpoint_dir)
            for workload, rows in suite.run_workloads(
                config, model, args.workloads, sizes, ceilings, args.storage_dir
            ):
                yield name, workload, rows
            del model  # before the next is loaded
    if "scheduling" in args.workloads:
        yield "tiny", "scheduling", [measure_scheduling(256, size) for size in (32, 4)]
    if "bookkeeping" in args.workloads:
        pages, repeats = ((100, 1000), 10) if args.small else ((10_000, 100_000), 1000)
        yield "cache", "bookkeeping", measure_bookkeeping(pages, repeats)
        yield "cache", "folder", measure_folder(pages, repeats, args.storage_dir)
    if "accuracy" in args.workloads:
        yield "starter", "accuracy", measure_accuracy(base.device, 16 if small else 2000)
    if "schemas" in args.workloads:
        yield "starter", "schemas", measure_schemas(base.device)
    if "speculation" in args.workloads:
        groups, rounds = ((1,), 1) if small else ((1, 4, 12, 48), 15)
        saving = measure_saving(base, args.requests or groups, args.rounds or rounds)
        yield "starter", "speculation", saving


def format_table(rows: Rows) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, *([_cell(row.get(name, "")) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return str(value)
