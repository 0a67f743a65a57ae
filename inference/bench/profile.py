"""Measures how a pass's time is divided between kernels."""

from collections import Counter

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from inference.bench.workloads import GREEDY, Figures, for_model, random_prompts
from inference.engine import Engine
from inference.results import Phase

PASSES = 24
# The first word that a kernel's name holds decides its row.
ROWS = {
    "_product": "experts",
    "_score": "routing",
    "_merit": "routing",
    "_choose": "routing",
    "_list_tiles": "attention",
    "_attend": "attention",
    "_merge": "attention",
    "flashinfer": "attention",
    "_rope_store": "qk_norm_rope_kv_write",
    "_add_norm": "residual_and_norm",
    "_sandwich_norm": "residual_and_norm",
    "_gate": "activation",
    "_quantize": "quantising",
    "_pick": "token_choice",
    "_rank": "token_choice",
    "_fill": "token_choice",
    "_probabilities": "token_choice",
    **dict.fromkeys(("nvjet", "gemm", "cutlass", "cublas", "_linear"), "dense_products_and_head"),
}


def profile_passes(engine: Engine, requests: int, prompt_tokens: int) -> Figures:
    """Returns each kind of kernel's mean milliseconds in a denoising pass. GPU only."""
    decoding = for_model(engine, GREEDY, (PASSES + 32) * engine.limits.block_size)
    prompts = random_prompts(engine, requests, prompt_tokens, 5 * 10**6)
    running = [engine.submit(prompt, decoding) for prompt in prompts]
    while any(request.phase is not Phase.DENOISING for request in running):
        engine.step()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        for _ in range(PASSES + 2):
            engine.step()
    for request in running:
        engine.cancel(request.id)
    while engine.busy:
        engine.step()

    events = [event for event in trace.events() if event.device_type == DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.end)
    # Renoising fills its blocks on the host, so its pass ends with the one copy of its draws.
    last = "Memcpy DtoH" if "renoising" in engine.checkpoint.spec.algorithms else "_fill"
    ends = [at for at, event in enumerate(events) if event.name.startswith(last)]
    # A chained kernel starts early and waits, so each is charged from the end of the one before.
    totals: Counter[str] = Counter()
    for at in range(ends[0] + 1, ends[-1] + 1):
        event, previous_end = events[at], events[at - 1].time_range.end
        start = max(previous_end, event.time_range.start)
        row = next((row for word, row in ROWS.items() if word in event.name), "other")
        totals[row] += event.time_range.end - start
        totals["idle_between_passes" if at - 1 in ends else "idle_between_kernels"] += (
            start - previous_end
        )
    per_pass = {row: total / (len(ends) - 1) / 1e3 for row, total in totals.most_common()}
    return {"requests": requests, "total": sum(per_pass.values())} | per_pass
