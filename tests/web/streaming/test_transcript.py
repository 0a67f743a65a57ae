import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from appliance.errors import Conflict
from appliance.messaging.streams import Entry
from web.streaming.transcript import Transcript


@st.composite
def entries_of(draw, answers):
    """Any pieces of each attempt's answer, in any order, so with gaps, repeats and stale ones."""
    entries = []
    for _ in range(draw(st.integers(0, 12))):
        attempt = draw(st.integers(0, len(answers) - 1))
        offset = draw(st.integers(0, len(answers[attempt])))
        text = answers[attempt][offset : offset + draw(st.integers(1, 5))]
        entries.append(Entry("text", attempt, offset, text))
    return entries


@settings(max_examples=300)
@given(st.data(), st.lists(st.text("a😀", max_size=6), min_size=1, max_size=3))
def test_what_is_shown_is_the_stored_answer_or_ends_in_an_error(data, answers):
    transcript, shown = Transcript(), ""
    try:
        for entry in data.draw(entries_of(answers)):
            if data.draw(st.booleans()):
                transcript = Transcript(mark=transcript.mark)  # a reconnection
            shown += transcript.take(entry)
            assert any(answer.startswith(shown) for answer in answers)
        shown += transcript.finish(answers[-1])
    except Conflict:
        assert len(set(answers)) > 1
    else:
        assert shown == answers[-1]


def test_a_rerun_is_silent_until_it_passes_what_was_shown():
    transcript = Transcript()
    pieces = [(1, 0, "one two"), (2, 0, "one"), (1, 7, " stale"), (2, 3, " two three")]
    assert [transcript.take(Entry("text", *p)) for p in pieces] == ["one two", "", "", " three"]


def test_a_rerun_that_ends_sooner_is_an_error():
    transcript = Transcript()
    transcript.take(Entry("text", 1, 0, "one two"))
    with pytest.raises(Conflict, match="differs"):
        transcript.finish("one")
