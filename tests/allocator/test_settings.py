"""Reading PYTORCH_CUDA_ALLOC_CONF."""

from __future__ import annotations

import os

import pytest

from memcases.allocator.settings import MIB, Settings, parse_settings
from memcases.allocator.torch_versions import NEWEST
from memcases.virtual_gpu.device.gpus import _settings_from


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", Settings()),
        ("backend:native,pinned_use_cuda_host_register:True,pinned_num_register_threads:8", Settings()),
        (" max_split_size_mb : 128 , expandable_segments:True", Settings(128 * MIB, expandable_segments=True)),
        ("garbage_collection_threshold:0.6", Settings(garbage_collection_threshold=0.6)),
        ("roundup_power2_divisions:4", Settings(roundup_power2_divisions=(4,) * 16)),
        ("roundup_power2_divisions:[4:2,16:8,>:4]", Settings(roundup_power2_divisions=(2, 2, 2, 0, 8, *[4] * 11))),
    ],
)
def test_text_is_read(text, expected):
    assert parse_settings(text) == expected


@pytest.mark.parametrize(
    ("text", "release", "sentence"),
    [
        ("expandable_segments:True", (2, 0), "torch 2.0 has no allocator option expandable_segments, which came in"),
        ("max_split_size_mb:20", (2, 0), "at least 21, not 20"),
        ("max_split_size_mb:19", NEWEST, "at least 20, not 19"),
        ("max_split_size_mb:lots", NEWEST, "needs a whole number"),
        ("max_split_size_mb", NEWEST, "needs a value"),
        ("max_split_size_mb=128", NEWEST, "written with a colon"),
        ("max_split_size:128", NEWEST, "did you mean max_split_size_mb"),
        ("expandable_segments:true", NEWEST, "True or False"),
        ("garbage_collection_threshold:1", NEWEST, "strictly between 0 and 1"),
        ("roundup_power2_divisions:3", NEWEST, "powers of two"),
        ("backend:cudaMallocAsync", NEWEST, "doesn't model"),
    ],
)
def test_bad_text_is_refused_in_one_sentence(text, release, sentence):
    with pytest.raises(ValueError, match=sentence):
        parse_settings(text, release)


def test_a_change_in_mid_run_resets_the_split_size_but_keeps_segments_expandable():
    before = parse_settings("max_split_size_mb:64,expandable_segments:True")
    assert parse_settings("", previous=before) == Settings(expandable_segments=True)


def test_the_newer_name_of_the_variable_counts_from_2_10_and_loses_to_the_older(monkeypatch):
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    assert [_settings_from(os.environ.get, (2, minor)) for minor in (9, 10)] == ["", "expandable_segments:True"]
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:32")
    assert _settings_from(os.environ.get, (2, 10)) == "max_split_size_mb:32"
