"""Which other settings and GPUs are tried, for made-up needs. test_runs.py has real ones."""

from types import SimpleNamespace

import pytest

from memcases import GiB
from memcases.hardware import parse_gpus
from memcases.searches.estimate.alternatives import leaner_settings, other_gpus, smallest_setups
from memcases.searches.estimate.settings import Settings, with_defaults
from memcases.targets.models import find_model


@pytest.fixture
def search(folder):
    """Run a search on a job that needs `need(settings, count)` GiB, or fails for None, and wastes `waste` more."""
    model = find_model(folder())

    def call(find, asked, gpu, need, waste=0):
        def run(asked, gpus):
            settings, usable = with_defaults(asked, model, gpus), gpus.card.total - gpus.context
            peak = (need(settings, gpus.count) or 0) * GiB
            fits, attempt = 0 < peak <= usable - waste * GiB, SimpleNamespace(peak=peak, usable=usable)
            known = {"asked": asked, "settings": settings, "gpus": gpus, "attempt": attempt, "size": peak}
            return SimpleNamespace(**known, need=peak or None, fits=fits, lacks_memory=bool(peak) and not fits)

        return list(find(SimpleNamespace(model=model, run=run), asked, run(asked, parse_gpus(gpu))))

    return call


def verdicts(tried):
    return [(str(each.gpus), each.fits) for each in tried]


def test_changes_add_up_until_one_fits_and_one_that_fails_is_dropped(search):
    def need(settings, count):
        return None if settings.checkpointing == "on" else {"train": 90, "lora": 20}[settings.task]

    tried = search(leaner_settings, Settings("train", checkpointing="off"), "RTX4090", need)
    assert [(each.need is None, each.fits) for each in tried] == [(True, False), *[(False, False)] * 2, (False, True)]
    assert tried[-1].asked == Settings("lora", checkpointing="off", dtype="bfloat16", optimizer="adamw-8bit")


def test_the_smallest_gpu_is_listed_with_the_smallest_that_clouds_rent(search):
    tried = search(smallest_setups, Settings("lora"), "H100", lambda *_: 9)
    assert verdicts(tried) == [("1xRTX3080-10GB", True), ("1xL4-24GB", True)]


def test_after_fragmentation_gpus_of_the_same_size_are_passed_over(search):
    tried = search(smallest_setups, Settings("lora"), "H100", lambda *_: 21, waste=3)
    assert verdicts(tried) == [("1xL4-24GB", False), ("1xRTX5090-32GB", True), ("1xA100-40GB", True)]


def test_gpus_are_added_until_usual_ones_are_enough(search):
    tried = search(smallest_setups, Settings("train"), "H100", lambda settings, count: 1100 / count + 5)
    assert verdicts(tried) == [("8xB200-180GB", True), ("16xH100PCIe-80GB", True), ("16xH100-80GB", True)]


def test_more_gpus_of_a_size_that_already_fits_arent_listed(search):
    tried = search(smallest_setups, Settings("train"), "H100", lambda settings, count: 100 + 30 / count)
    assert verdicts(tried) == [("1xH200-141GB", True)]


def test_a_job_that_doesnt_fit_gets_a_larger_gpu_and_more_of_its_own(search):
    tried = search(other_gpus, Settings("train"), "L4", lambda settings, count: 120 / count + 10)
    assert verdicts(tried) == [("1xH200-141GB", True), ("8xL4-24GB", False), ("16xL4-24GB", True)]


def test_gpus_arent_added_once_they_stop_helping(search):
    assert verdicts(search(other_gpus, Settings("train"), "B300", lambda *_: 400)) == [("2xB300-288GB", False)]
