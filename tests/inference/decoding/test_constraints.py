"""Constrained answers are valid, whatever the family, the algorithm and the interruptions."""

import json
import math
import random
import re
import threading
from collections import Counter
from dataclasses import replace

import pytest

from inference.config import FILLING_ALGORITHMS, Decoding
from inference.errors import InvalidInput
from tests.goldens import FAMILIES
from tests.inference.decoding.schemas import random_schema
from tests.inference.driving import answer, assert_idle, finish, prompt, step_until, tiny_engine

compiler = pytest.importorskip("inference.decoding.compiler")
jsonschema = pytest.importorskip("jsonschema_rs")

RECORD = {
    "type": "object",
    "properties": {
        "is_the_first_of_them": {"type": "boolean"},
        "name": {"type": "string", "maxLength": 12},
        "and_a_number_for_it": {"type": "integer", "minimum": 0, "maximum": 999},
    },
    "required": ["is_the_first_of_them", "name", "and_a_number_for_it"],
}


@pytest.fixture(scope="module")
def engine():
    with tiny_engine(block_size=4) as engine:
        yield engine
        assert_idle(engine)


def random_requests(seed, count, algorithms=FILLING_ALGORITHMS):
    rng = random.Random(seed)
    decodings = [
        Decoding(
            json_schema=random_schema(rng),
            max_new_tokens=490,
            algorithm=algorithms[n % len(algorithms)],
            threshold=rng.choice([0, 0.3, 0.9]),
            steps=rng.choice([1, 3, None]),
            temperature=rng.choice([0, 1, 5]),
            top_k=rng.choice([0, 0, 3]),
            top_p=rng.choice([1, 0.8]),
            frequency_penalty=rng.choice([None, 1]),
            logprobs=rng.choice([None, 1]),
            seed=n,
        )
        for n in range(count)
    ]
    return [prompt(rng.randint(1, 20), n) for n in range(count)], decodings


def assert_valid(result, decoding):
    assert result.finish_reason == "stop", (result.error, result.text)
    schema, value = json.loads(decoding.json_schema), json.loads(result.text)
    jsonschema.validate(schema, value, validate_formats=True)


@pytest.mark.parametrize("family", sorted({*FAMILIES} - {"diffusion_gemma"}))
def test_answers_fit_generated_schemas_and_leave_their_neighbours_alone(family):
    free = Decoding(max_new_tokens=20, ignore_eos=True, temperature=1, seed=1)
    with tiny_engine(family) as engine:
        prompts, decodings = random_requests(family, 18, engine.checkpoint.spec.algorithms)
        *results, beside = engine.generate([*prompts, prompt(9)], [*decodings, free])
        for result, decoding in zip(results, decodings, strict=True):
            assert_valid(result, decoding)
        assert answer(beside) == answer(engine.generate([prompt(9)], free)[0])
        assert_idle(engine)


@pytest.mark.parametrize("family", ["sdar", "fast_dllm_v2", "nemotron"])
def test_preemption_changes_no_constrained_answer(family):
    prompts, decodings = random_requests("preempted", 12)
    with tiny_engine(family, block_size=4) as engine:
        calm = engine.generate(prompts, decodings)
        requests = list(map(engine.submit, prompts, decodings))
        while engine.busy:
            for _ in range(3):
                engine.step()
            assert engine.resize_pool(640)
        assert_idle(engine)
    assert sum(request.preemptions for request in requests) > 10
    for request, result, decoding in zip(requests, calm, decodings, strict=True):
        assert_valid(request.result, decoding)
        assert answer(request.result) == answer(result)


@pytest.mark.parametrize("family", ["sdar", "llada2_1", "fast_dllm_v2"])
def test_a_rerun_from_any_block_finishes_a_generated_schema_the_same(family):
    prompts, decodings = random_requests(f"rerun {family}", 12)
    rng = random.Random(family)
    with tiny_engine(family, block_size=4) as engine:
        firsts = list(map(engine.submit, prompts, decodings))
        sent = {request.id: [[]] for request in firsts}
        for update in finish(engine):
            sent[update.request_id].append([*sent[update.request_id][-1], *update.ids])
        reruns = [
            engine.submit(ids, decoding, resume=rng.choice(sent[first.id][1:]))
            for first, ids, decoding in zip(firsts, prompts, decodings, strict=True)
        ]
        finish(engine)
        assert_idle(engine)
    assert sum(0 < r.result.resumed_tokens < len(r.result.output_ids) for r in reruns) > 5
    for first, rerun, decoding in zip(firsts, reruns, decodings, strict=True):
        assert_valid(rerun.result, decoding)
        assert answer(rerun.result) == answer(first.result)


@pytest.mark.parametrize("family", ["llada2_1", "fast_dllm_v2"])
def test_an_answer_that_is_resumed_after_any_update_is_the_same(family):
    settings = {"temperature": 1, "seed": 3, "presence_penalty": 1, "logprobs": 0}
    decoding = Decoding(json_schema=RECORD, **settings)
    with tiny_engine(family) as engine:
        first = engine.submit(prompt(5), decoding)
        given, reruns = [], []
        for update in finish(engine):
            given = [*given, *update.ids]
            reruns.append((len(given), engine.submit(prompt(5), decoding, resume=given)))
        finish(engine)
    assert_valid(first.result, decoding)
    assert len(reruns) > 4
    for count, rerun in reruns:
        assert answer(rerun.result) == answer(first.result)
        assert rerun.result.resumed_tokens == count
        assert [entry is None for entry in rerun.result.logprobs] == [
            place < count for place in range(len(given))
        ]


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"regex": r"\d{2,4}/(é|ß)+x"}, r"[0-9]{2,4}/[éß]+x"),
        ({"regex": ""}, ""),
        ({"regex": "e\u0301<think>[ab]"}, "e\u0301<think>[ab]"),
        ({"choices": ["no", "none", 'a "b"\n']}, 'no|none|a "b"\n'),
        ({"grammar": 'root ::= "(" item{2,3} ")"\nitem ::= [0-9]'}, r"\([0-9]{2,3}\)"),
        ({"grammar": 'start: <[275]> %json {"enum": [1, 2]} </think>'}, "<think>[12]</think>"),
    ],
)
def test_each_kind_of_constraint_is_followed(engine, settings, pattern):
    decodings = [Decoding(temperature=20, seed=seed, **settings) for seed in range(6)]
    for result in engine.generate([prompt(7)] * 6, decodings):
        assert result.finish_reason == "stop"
        assert re.fullmatch(pattern, result.text)


@pytest.mark.parametrize("family", ["sdar", "fast_dllm_v2"])
def test_forced_tokens_cost_no_pass(family):
    between = "_" * 27
    decoding = Decoding(regex=f"{between}[ab]{between}[ab]{between}", logprobs=2)
    with tiny_engine(family, block_size=4) as engine:
        [result, only] = engine.generate([prompt(6)] * 2, [decoding, Decoding(choices=["one"])])
        assert engine.stats().passes == 2
    assert re.fullmatch(decoding.regex, result.text)
    chosen = [entry for entry in result.logprobs if entry.top != ((entry.id, 0.0),)]
    assert [len(entry.top) for entry in chosen] == [2, 2]
    assert (only.text, only.finish_reason, only.choice_probability) == ("one", "stop", 1)


@pytest.mark.parametrize("family", ["sdar", "fast_dllm_v2", "nemotron"])
def test_a_forced_run_that_waits_for_pages_changes_neither_its_answer_nor_a_neighbours(family):
    prompts = [prompt(120), prompt(6)]
    decodings = [
        Decoding(max_new_tokens=40, ignore_eos=True, temperature=0),
        Decoding(regex=f"[ab]{'_' * 120}[a-z]{{12}}", max_new_tokens=140, temperature=0),
    ]
    with tiny_engine(family, block_size=4) as engine:
        roomy = engine.generate(prompts, decodings)
    with tiny_engine(family, block_size=4, device_tokens=208, max_pass_tokens=16) as engine:
        crowded = engine.generate(prompts, decodings)
        assert_idle(engine)
    assert list(map(answer, crowded)) == list(map(answer, roomy))


def test_a_schema_leaves_no_room_for_whitespace_or_invented_properties(engine):
    [result] = engine.generate([prompt(3)], Decoding(json_schema=RECORD, temperature=50, seed=0))
    value = json.loads(result.text)
    assert list(value) == RECORD["required"]
    assert re.fullmatch(r'\{"\w+": \w+, "name": ".*", "\w+": \d+\}', result.text, re.DOTALL)


def test_only_the_constraint_or_the_length_ends_an_answer(engine):
    whole = Decoding(json_schema=RECORD, stop=["name"], ignore_eos=True)
    lengths = range(1, 40)
    full, *cut = engine.generate(
        [prompt(5)] * 40, [whole, *(replace(whole, max_new_tokens=n) for n in lengths)]
    )
    assert_valid(full, whole)
    for result, length in zip(cut, lengths, strict=True):
        assert (result.output_ids, result.finish_reason) == (full.output_ids[:length], "length")


def test_a_label_is_drawn_as_often_as_its_probability_says(engine):
    decodings = [
        Decoding(choices=["a", "ab", "ac", "b", "c", "d"], temperature=1, seed=seed)
        for seed in range(400)
    ]
    results = engine.generate([prompt(6, seed=4)] * 400, decodings)
    counts = Counter(result.text for result in results)
    stated = {result.text: result.choice_probability for result in results}
    assert len(counts) > 1
    assert sum(stated.values()) == pytest.approx(1, abs=0.02)
    for label, probability in stated.items():
        spread = math.sqrt(400 * probability * (1 - probability))
        assert abs(counts[label] - 400 * probability) < 4 * spread + 1


@pytest.mark.parametrize(
    ("settings", "resume", "cause"),
    [
        ({"regex": "(a"}, [], "regex: .*unclosed group"),
        ({"grammar": "root ::= lost"}, [], "grammar: .*'lost' not found"),
        ({"grammar": 'start: /[ab]/ loop\nloop: loop "c"'}, [], "grammar: "),
        ({"choices": ["yes", "no"]}, [0], "choices: the resumed output does not fit it"),
    ],
)
def test_a_constraint_that_fails_in_the_engine_ends_only_its_request(
    engine, settings, resume, cause
):
    bad = engine.submit(prompt(5), Decoding(**settings), resume=resume)
    good = engine.submit(prompt(5), Decoding(choices=["yes", "no"]))
    finish(engine)
    assert (bad.result.finish_reason, good.result.finish_reason) == ("error", "stop")
    assert re.match(cause, bad.result.error)


def test_generate_refuses_a_bad_constraint_before_it_runs_anything(engine):
    with pytest.raises(InvalidInput, match="unclosed group"):
        engine.generate([prompt(5)] * 2, [Decoding(), Decoding(regex="(a")])
    assert not engine.busy


def test_other_requests_run_while_a_constraint_compiles(engine, monkeypatch):
    release, to_lark = threading.Event(), compiler.to_lark
    monkeypatch.setattr(compiler, "to_lark", lambda *args: release.wait() and to_lark(*args))
    try:
        slow = engine.submit(prompt(5), Decoding(regex="slow[12]"))
        cancelled = engine.submit(prompt(5), Decoding(regex="slow[34]"))
        free = engine.submit(prompt(5), Decoding(max_new_tokens=8))
        step_until(engine, lambda: free.result)
        assert engine.cancel(cancelled.id)
        assert slow.result is None
    finally:
        release.set()
    finish(engine)
    assert (slow.result.text[:4], cancelled.result.finish_reason) == ("slow", "cancelled")
