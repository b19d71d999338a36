"""The search, on made-up workloads."""

from hypothesis import given, settings
from hypothesis import strategies as st

from memcases.searches.fit.largest_search import DOUBTFUL, MOST_UNJUDGED, Bracket, search, search_near

quickly = settings(max_examples=200, derandomize=True, deadline=None, database=None)


def searched(low, high, workload):
    asked = []
    bracket = search(low, high, lambda value: asked.append(value) or workload(value))
    assert len(set(asked)) == len(asked)
    assert all(low <= value <= high for value in asked)
    assert {low, high} == set(asked[:2])
    return bracket, asked


@quickly
@given(low=st.integers(-50, 50), width=st.integers(0, 10**9), data=st.data())
def test_a_threshold_is_found_in_logarithmically_many_runs(low, width, data):
    high = low + width
    limit = data.draw(st.integers(low - 1, high))
    bracket, asked = searched(low, high, lambda value: value <= limit)
    assert bracket == Bracket(limit if limit >= low else None, limit + 1 if limit < high else None, True)
    assert len(asked) <= 2 + width.bit_length()


@quickly
@given(guess=st.integers(-5, 3000), limit=st.integers(0, 1000))
def test_a_search_from_any_guess_finds_the_threshold_and_stays_near_both(guess, limit):
    asked = []
    bracket = search_near(guess, 1, 1000, lambda value: asked.append(value) or value <= limit)
    assert bracket == Bracket(limit or None, limit + 1 if limit < 1000 else None, True)
    assert len(set(asked)) == len(asked)
    assert 1 <= min(asked) <= max(asked) <= min(1000, max(guess, 2 * limit + 1))


@quickly
@given(st.lists(st.sampled_from([True, True, False, False, None]), min_size=1, max_size=40))
def test_whatever_the_workload_does_each_claim_was_measured(answers):
    bracket, asked = searched(0, len(answers) - 1, answers.__getitem__)
    assert bracket.fits == max((value for value in asked if answers[value]), default=None)
    assert bracket.fails is None or (bracket.fails in asked and answers[bracket.fails] is False)
    above = 0 if bracket.fits is None else bracket.fits + 1
    assert bracket.settled == (above == len(answers) or above == bracket.fails)
    assert sum(answers[value] is None for value in asked) <= MOST_UNJUDGED


@quickly
@given(limit=st.integers(1, 99), crashing=st.integers(1, 100))
def test_one_crash_hides_the_answer_only_if_it_is_at_the_limit(limit, crashing):
    bracket, _ = searched(1, 100, lambda value: None if value == crashing else value <= limit)
    assert bracket.settled == (crashing not in (limit, limit + 1))
    assert not bracket.settled or bracket.fits == limit


def test_a_workload_that_crashes_at_both_ends_is_not_tried_again():
    assert searched(1, 1000, lambda value: None) == (Bracket(None, None, False), [1, 1000])


@quickly
@given(limit=st.integers(1, 999), band=st.integers(1, 1000))
def test_the_largest_value_known_to_fit_is_found_below_those_in_doubt(limit, band):
    bracket, asked = searched(1, 1000, lambda value: DOUBTFUL if limit < value <= limit + band else value <= limit)
    assert (bracket.fits, bracket.settled) == (limit, False)
    assert len(asked) <= 12


def test_a_doubt_at_every_value_ends_the_search_but_one_at_the_bottom_does_not():
    assert searched(1, 1000, lambda value: DOUBTFUL) == (Bracket(None, None, False), [1, 1000])
    assert searched(1, 1000, lambda value: value < 600 and DOUBTFUL)[1] == [1, 1000, 500]
    assert searched(1, 1000, lambda value: DOUBTFUL if value == 1 else value <= 70)[0] == Bracket(70, 71, True)
