"""LLaDA2.2's decoding, beyond its recorded answers."""

from dataclasses import replace

import pytest

from inference.config import Decoding
from inference.errors import InvalidInput
from tests.inference.driving import answer, assert_idle, prompt, tiny_engine

DELETE, SPLIT, MASK = 278, 279, 274
EAGER = Decoding(max_new_tokens=16, ignore_eos=True, logit_bias={DELETE: 100, SPLIT: 100}, seed=0)


@pytest.fixture(scope="module")
def engine():
    with tiny_engine("llada2_2") as engine:
        yield engine
        assert_idle(engine)


@pytest.mark.parametrize("algorithm", ["insert_delete", "joint_threshold", "static"])
def test_no_answer_holds_an_edit_however_much_the_model_wants_one(engine, algorithm):
    decodings = [replace(EAGER, algorithm=algorithm, temperature=t) for t in (0, 1)]
    for result in engine.generate([prompt(5), prompt(8)], decodings):
        assert len(result.output_ids) == 16
        assert {DELETE, SPLIT, MASK}.isdisjoint(result.output_ids)


def test_a_sampled_answer_depends_on_its_seed_and_not_on_its_batch(engine):
    sampled = [Decoding(max_new_tokens=12, temperature=1, top_k=20, seed=n) for n in range(3)]
    plain = Decoding(max_new_tokens=12, algorithm="threshold")
    *together, _ = engine.generate([prompt(9)] * 4, [*sampled, plain])
    alone = [engine.generate([prompt(9)], decoding)[0] for decoding in sampled]
    assert list(map(answer, together)) == list(map(answer, alone))
    assert len({result.text for result in alone}) == 3


def test_an_edit_in_the_prompt_is_left_alone(engine):
    request = engine.submit([5, DELETE, SPLIT, 6], Decoding(max_new_tokens=4, ignore_eos=True))
    engine.step(), engine.step()
    assert engine._lanes.partial_block(request.lane).tokens[:4] == [5, DELETE, SPLIT, 6]
    engine.generate([prompt(3)], Decoding(max_new_tokens=40, ignore_eos=True))
    assert len(request.result.output_ids) == 4


def test_what_it_cannot_do_is_refused_with_the_reason(engine):
    with pytest.raises(InvalidInput, match=r"logprobs.*moves tokens"):
        engine.submit(prompt(3), Decoding(logprobs=1))
    with pytest.raises(InvalidInput, match=r"block_size.*multiple of 8"):
        tiny_engine("llada2_2", block_size=4)
    with pytest.raises(InvalidInput, match="not trained for insert_delete"):
        tiny_engine("llada2_1", decoding=Decoding(algorithm="insert_delete"))
