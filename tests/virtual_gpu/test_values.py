"""Programs that look at unknown data go on, say what they were told, and warn where that may hide memory."""

from pathlib import Path

import pytest

SOURCE = (Path(__file__).parent / "programs" / "unknown_data.py").read_text().splitlines()


def line(name):
    (number,) = (at for at, text in enumerate(SOURCE, 1) if text.endswith(f"# line: {name}"))
    return f"unknown_data.py:{number}"


@pytest.fixture(scope="module", params=["reported_python", "current_python"])
def checks(request, run_checks):
    chosen = [f"{line('chosen truth')}=true", f"programs/{line('chosen number')}=7", "unknown_data.py:1=false"]
    chosen.append(f"{line('chosen count')}=3")
    options = [word for each in chosen for word in ("--stand-in", each)]
    return run_checks("unknown_data.py", request.getfixturevalue(request.param), "--gpu", "A100-40GB", *options)


def test_an_unknown_mask_counts_as_full(checks):
    assert checks["accuracy"] == {"answer": [256, 1024, 256, [[True], [True]]], "warned": {}}
    assert checks.run["assumptions"][f"read {line('correct')}"] == f"Unknown data reads as 256 at {line('correct')}."


def test_a_function_that_tests_data_in_a_loop_frees_its_tensors_as_it_returns(checks):
    assert checks["converging"]["answer"] == 0


def test_an_expert_may_get_no_tokens(checks):
    assert checks["idle_expert"] == {"answer": [64, 4], "warned": {}}


def test_answers_about_the_same_tensors_agree(checks):
    assert checks["consistency"]["answer"] == {
        "pairs": [[True, False, False, True, False, False]] * 4,
        "numbers": [True, False, True, 1.0],
        "mask": [True, False, False],
    }


def test_a_healthy_loop_takes_every_step_and_keeps_its_best_without_a_warning(checks):
    assert checks["healthy_loop"] == {"answer": {"steps": 5, "saved": [0, 1, 2, 3, 4]}, "warned": {}}
    assert checks.run["assumptions"][f"read {line('best')}"].endswith(f"{line('best').split(':')[1]} is True.")


def test_no_expert_is_left_empty(checks):
    assert checks["experts"] == {"answer": 4, "warned": {}}


def test_a_branch_that_skips_work_is_a_warning_that_names_the_other(checks):
    assert checks["skipped_branch"]["answer"] == checks["early_exit"]["answer"] == 0
    assert f"The test at {line('skipped')} " in checks["skipped_branch"]["warned"]["skipped-work"]
    assert "when it is True" in checks["skipped_branch"]["warned"]["skipped-work"]
    assert list(checks["early_exit"]["warned"]) == ["early-stop"]


def test_a_loop_that_only_logs_and_saves_its_best_leaves_nothing_to_try(checks):
    assert checks["logging_and_saving"] == {"answer": 0, "warned": {}}


def test_a_check_of_two_like_results_passes_but_one_for_convergence_does_not(checks):
    assert checks["self_checks"] == {"answer": [True] * 4, "warned": {}}
    assert checks["convergence"] == {"answer": 7, "warned": {}}


def test_the_user_chooses_a_branch_or_a_number_and_hears_of_a_line_that_reads_nothing(checks):
    assert checks["chosen"] == {"answer": [[4], 7], "warned": {}}
    warned = {warning["name"]: warning["sentence"] for warning in checks.run["warnings"]}
    assert "read at unknown_data.py:1, so" in warned["unused-stand-in"]


def test_an_integer_that_nothing_speaks_for_is_a_warning(checks):
    assert checks["made_up_integer"]["answer"] == 1
    assert list(checks["made_up_integer"]["warned"]) == ["guessed-size"]
    assert checks["reported_integer"]["warned"] == {}


@pytest.mark.parametrize("name", ["size_from_a_float", "size_from_what_is_left", "mask_from_a_copy", "unbounded"])
def test_a_size_that_is_no_upper_bound_is_a_warning(checks, name):
    assert list(checks[name]["warned"]) == ["guessed-size"]


def test_early_stopping_sees_a_loss_that_falls(checks):
    assert checks["early_stopping_on_a_loss"] == {
        "answer": pytest.approx([1 - n / 20 for n in range(10)]),
        "warned": {},
    }
    assert checks["early_stopping_on_tensors"] == {"answer": 10, "warned": {}}


@pytest.mark.parametrize("name", ["early_stopping_on_a_score", "early_stopping_on_picks"])
def test_a_loop_that_stops_early_all_the_same_is_a_warning(checks, name):
    assert (checks[name]["answer"], list(checks[name]["warned"])) == (2, ["early-stop"])


def test_work_that_a_number_keeps_from_running_is_a_warning_and_work_that_runs_is_none(checks):
    assert f"The test at {line('never')} " in checks["work_behind_a_number"]["warned"]["skipped-work"]
    assert list(checks["work_behind_a_copy"]["warned"]) == ["skipped-work"]


def test_watching_a_loop_keeps_no_tensor_alive(checks):
    assert checks["lifetimes_are_untouched"] == {"answer": [0, 0, 0], "warned": {}}


def test_scaling_clipping_and_checks_for_nan_skip_no_step(checks):
    assert checks["mixed_precision"] == {"answer": [65536.0] * 3, "warned": {}}


def test_ops_that_check_their_own_data_go_on(checks):
    assert checks["checked_inside_torch"] == {"answer": [[4, 4], [4, 4], [4, 4], [4]], "warned": {}}


def test_sizes_that_depend_on_data_take_their_upper_bound_and_say_so(checks):
    assert checks["bounds"]["warned"] == checks["size_from_a_count"]["warned"] == {}
    assert checks["bounds"]["answer"] == {
        **{"nonzero": [30, 2], "where": [30], "rows": [6, 5], "masked_select": [30], "chosen": [3, 2]},
        **{"unique": [30], "unique truths": [2], "unique rows": [6, 5], "unique classes": [4], "inverse": [6, 5]},
        **{"runs": [30], "bins": [7], "repeats": [30, 5]},
    }
    assert checks["size_from_a_count"]["answer"] == 8
    for name in ("nonzero", "count"):
        assert checks.run["assumptions"][f"upper-bound {line(name)}"].endswith("That is an upper bound.")
    assert "upper-bound" not in [warning["name"] for warning in checks.run["warnings"]]


def test_a_mask_of_a_few_picks_is_bounded_by_their_number(checks):
    assert checks["sampled"] == {"answer": [16 + 48, 16 + 48, 16], "warned": {}}


def test_writing_a_tensor_through_a_mask_takes_its_indices(checks):
    assert checks["written_through_a_mask"]["answer"] == [0, 1024 * 1024 * 2 * 8]


def test_routing_gives_each_expert_its_share_of_the_tokens(checks):
    assert checks["routing"]["answer"] == {"loads": [1024] * 64, "sizes": [1024] * 64}
    assert list(checks["routing"]["warned"]) == ["uneven-routing"]


def test_random_numbers_take_host_memory_only_once_read_and_follow_the_seed(checks):
    taken, values, *same = checks["drawn_later"]["answer"]
    assert taken < 64 << 20  # Drawn at once, they would take 4,000 MiB.
    assert (values, same) == ([5, 6, 7, 8, 9], [False, True])


def test_a_small_model_is_computed_only_at_first_and_other_tensors_always(checks):
    assert checks["small_model"]["answer"] == {"first": 4.0, "last": 1.0, "plain": 32.0, "threads": 2}
    assert "small-model" in checks.run["assumptions"]


def test_an_oom_at_an_upper_bound_is_a_warning_and_a_real_count_settles_it(on_gpu):
    source = """
        import torch
        scores = torch.randn(1 << 20, device="cuda")
        kept = scores[scores > 3]
        features = kept[:, None] * torch.ones(2048, device="cuda")
    """
    run = on_gpu(source)
    assert (run["outcome"], run["verdict"]) == ("oom", "unknown")
    assert [(each["name"], each["settled_by"]) for each in run["warnings"]] == [
        ("upper-bound", "--stand-in script.py:4=NUMBER")
    ]
    run = on_gpu(source, "--stand-in", "script.py:4=1400")
    assert (run["outcome"], run["warned"]) == ("completed", {})


def test_no_loop_spins_in_silence(checks):
    assert checks["endless_loops"] == {"answer": [1000, 1000, 1001], "warned": {}}
    assert checks["endless_through_a_function"]["warned"] == {}
    assert sum("was ended after 1,000 reads" in said for said in checks.run["assumptions"].values()) == 6
    assert list(checks["growing_without_end"]["warned"]) == ["endless-loop"]
    assert "endless-loop" not in checks["short_loops_again_and_again"]["warned"]
    assert checks["long_loop"] == {"answer": 1001, "warned": {}}
    assert "it will never end" in checks.run["assumptions"][f"loop {line('long loop')}"]


def test_generation_from_unknown_tokens_runs_to_its_limit(checks):
    assert checks["generation"] == {"answer": 150, "warned": {}}
    assert checks["own_generation"] == {"answer": 1200, "warned": {}}
    assert checks["generation_without_a_limit"] == {"answer": 1000, "warned": {}}


@pytest.mark.parametrize("given", ["train.py=true", "train.py:14=maybe", "train.py:14=nan", "14=1"])
def test_a_stand_in_that_is_no_line_and_value_is_refused(refused, tmp_path, given):
    (tmp_path / "train.py").touch()
    assert "--stand-in takes FILE:LINE=" in refused("run", "train.py", "--stand-in", given)


def test_a_python_number_can_be_copied_into_a_tensor(on_gpu):
    run = on_gpu("""
        import torch
        scale = torch.empty(2, dtype=torch.float64, device="cuda")
        assert scale.copy_(0.1).tolist() == [0.1, 0.1]
    """)
    assert (run["outcome"], run["warned"]) == ("completed", {}), run["error"]
