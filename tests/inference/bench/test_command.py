import json
import shutil

import pytest
import torch

from inference.__main__ import main
from inference.bench.limit import Ceilings, limit_tokens_per_s, pass_limit_seconds
from inference.bench.synthetic import SHAPES, synthetic_model, write_checkpoint
from inference.bench.words import FIRST_WORD, add_tokenizer, spell
from inference.cache.config import EVICTION_POLICIES
from inference.config import EngineConfig
from inference.execution.loader import load_model
from inference.models.checkpoint import open_checkpoint
from tests.paths import CHECKPOINTS

TINY = EngineConfig(model="tiny", device="cpu")


def test_the_benchmark_runs_small_on_a_cpu_and_reports_tables_and_json(capsys, tmp_path):
    assert main(["bench", "--device", "cpu", "--storage-dir", str(tmp_path)]) == 0
    tables, _, document = capsys.readouterr().out.partition("\n{")
    report = json.loads("{" + document)
    assert "tiny: throughput" in tables
    assert report["machine"]["ceilings"][0]["copy_gb_per_s"] > 0
    rows = report["tiny"]["throughput"]
    assert [row["requests"] for row in rows] == [1, 4]
    assert all(row["tokens_per_pass"] >= 1 and row["peak_memory_gib"] > 0 for row in rows)
    [tiers] = report["tiny"]["cache_details"]
    assert tiers["host"]["first_block"]["cached_tokens"]["host"] == 128
    assert tiers["folder"]["first_block"]["cached_tokens"]["storage"] == 128
    assert not list(tmp_path.iterdir())


def test_the_benchmark_takes_a_real_checkpoint(tmp_path):
    folder, file = str(CHECKPOINTS / "sdar"), tmp_path / "report.json"
    flags = ["--model", folder, "--workloads", "modes", "--requests", "2", "--json", str(file)]
    assert main(["bench", "--device", "cpu", *flags]) == 0
    rows = json.loads(file.read_text())[folder]["modes"]
    assert [row["mode"] for row in rows] == ["greedy", "sampled", "editing"]


@pytest.mark.parametrize("family", ["llada2_2", "nemotron", "diffusion_gemma"])
def test_a_pass_of_each_newer_network_is_timed_beside_its_limit(tmp_path, family):
    folder, file = str(CHECKPOINTS / family), tmp_path / "report.json"
    flags = ["--model", folder, "--workloads", "throughput", "--requests", "2", "--json", str(file)]
    assert main(["bench", "--device", "cpu", *flags]) == 0
    [row] = json.loads(file.read_text())[folder]["throughput"]
    assert row["pass_ms"] > 0 and row["limit_pass_ms"] > 0


def test_the_constraints_workload_keeps_every_request_running_on_random_weights(tmp_path):
    pytest.importorskip("llguidance")
    file = tmp_path / "report.json"
    flags = ["--workloads", "constraints", "first_block", "--requests", "2", "--json", str(file)]
    assert main(["bench", "--device", "cpu", *flags]) == 0
    rows = json.loads(file.read_text())["tiny"]["constraints"]
    assert [row["mode"] for row in rows] == ["free", "string", "records", "logprobs", "penalties"]
    assert all(row["requests"] == 2 and row["tokens_per_pass"] >= 1 for row in rows)


def test_the_drafts_workload_compares_no_drafts_with_a_losing_and_an_open_budget(tmp_path):
    file = tmp_path / "report.json"
    flags = ["--workloads", "drafts", "--rounds", "1", "--json", str(file)]
    assert main(["bench", "--device", "cpu", *flags]) == 0
    rows = json.loads(file.read_text())["tiny"]["drafts"]
    saved = {(row["requests"], row["budget"]): row["saved_passes"] for row in rows}
    assert list(saved) == [(1, "none"), (1, "losing"), (1, "open"), (4, "none"), (4, "losing")]
    assert saved[1, "none"] == 0 <= saved[1, "losing"] < saved[1, "open"]


def test_the_bookkeeping_workload_evicts_under_every_policy_and_leaves_no_file(tmp_path):
    file = tmp_path / "report.json"
    flags = ["--workloads", "bookkeeping", "--storage-dir", str(tmp_path), "--json", str(file)]
    assert main(["bench", "--device", "cpu", "--small", *flags]) == 0
    report = json.loads(file.read_text())["cache"]
    evicting = {row["policy"] for row in report["bookkeeping"] if row["evicted_pages"]}
    assert evicting == set(EVICTION_POLICIES)
    assert [row["pages"] for row in report["folder"]] == [100, 1000]
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--requests", "0"], "--requests"),
        (["--workloads", "profile"], "needs a GPU"),
        (["--json", "/nowhere/report.json"], "--json"),
    ],
)
def test_bad_flags_are_named_before_anything_runs(capsys, flags, named):
    assert main(["bench", "--device", "cpu", *flags]) == 2
    captured = capsys.readouterr()
    assert named in captured.err
    assert not captured.out


def test_a_written_checkpoint_holds_the_weights_that_are_made_in_memory(tmp_path):
    made = synthetic_model(TINY).decoder
    loaded = load_model(EngineConfig(model=write_checkpoint(TINY, tmp_path), device="cpu")).decoder
    assert torch.equal(made.head, loaded.head)
    assert torch.equal(made.layers[1].mlp.gate_up, loaded.layers[1].mlp.gate_up)


def test_the_limit_is_the_arithmetic_where_that_takes_longer():
    model, ceilings = synthetic_model(TINY), Ceilings(bytes_per_s=1e30, flops=1e9)
    load = {"prompt_tokens": 0, "new_tokens": 1, "tokens_per_pass": 1, "kv_itemsize": 2}
    one, many = (
        limit_tokens_per_s(model, ceilings, requests=n, experts=8, **load) for n in (1, 64)
    )
    assert one == pytest.approx(many) and one < 1000


def test_the_limit_counts_only_the_experts_that_a_pass_reaches():
    model = synthetic_model(TINY)
    workload = {"requests": 1, "prompt_tokens": 0, "new_tokens": 1, "tokens_per_pass": 1}

    def bytes_read(experts):
        ceilings = Ceilings(bytes_per_s=1, flops=1e30)
        return 1 / limit_tokens_per_s(model, ceilings, kv_itemsize=0, experts=experts, **workload)

    assert bytes_read(8) == pytest.approx(model.decoder.nbytes - model.decoder.embedding.nbytes)
    assert bytes_read(8) - bytes_read(7) == pytest.approx(3 * 64 * 32 * 4)


def test_a_pass_is_limited_by_its_reading_or_its_products_whichever_is_longer():
    model = synthetic_model(TINY)

    def seconds(requests, flops):
        load = {"kv_itemsize": 0, "requests": requests, "context": 0, "experts": 8}
        return pass_limit_seconds(model, Ceilings(bytes_per_s=1, flops=flops), **load)

    read = model.decoder.nbytes - model.decoder.embedding.nbytes
    assert seconds(1, flops=1e9) == seconds(2, flops=1e9) == pytest.approx(read)
    assert seconds(2, flops=1e-3) == pytest.approx(2 * seconds(1, flops=1e-3))


def test_words_encode_to_the_ids_that_they_spell_in_a_full_size_vocabulary(tmp_path):
    shutil.copy(SHAPES / "LLaDA2.0-mini.json", tmp_path / "config.json")
    add_tokenizer(tmp_path)
    checkpoint = open_checkpoint(EngineConfig(model=tmp_path), weights=False)
    ids = list(range(FIRST_WORD, checkpoint.spec.vocab_size))
    assert checkpoint.tokenizer.encode(spell(ids)) == ids
    assert checkpoint.tokenizer.decode(ids) == spell(ids)
