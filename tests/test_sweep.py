"""The sweep must tell the kinds of failure apart, and its page must show its results."""

import os
import signal
import time
from dataclasses import replace

import pytest

from scripts.sweep import results
from scripts.sweep.isolation import isolated
from scripts.sweep.results import Result, Status
from scripts.sweep.shrinking import tiny_configs
from scripts.sweep.tasks import fill_mask
from scripts.sweep.trial import try_architecture

AMPLE = {"seconds": 60, "gigabytes": 1000}


def test_the_page_is_up_to_date():
    assert results.PAGE.read_text(encoding="utf-8") == results.page()


@pytest.mark.parametrize(
    ("fault", "limits", "ending"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), {}, "crashed"),
        (lambda: time.sleep(60), {"seconds": 1}, "timed out"),
        (lambda: bytearray(2**28), {"gigabytes": 0.1}, "crashed"),
    ],
)
def test_a_trial_that_dies_has_the_result_of_its_stage(fault, limits, ending):
    def trial(folder):
        yield Result(Status.NOT_RUN, "building")
        fault()
        yield Result(Status.PASS)

    assert isolated(trial, **AMPLE | limits) == (Status.NOT_RUN, f"{ending} while building")


def other_weights(config, source):
    check = fill_mask.prepare(config, source)
    fill_mask.prepare(config, source)
    return check


def no_weights(config, source):
    check = fill_mask.prepare(config, source)
    (source / "model.safetensors").unlink()
    return check


@pytest.mark.parametrize(
    ("prepare", "status"),
    [
        (fill_mask.prepare, Status.PASS),
        (other_weights, Status.WRONG),
        (no_weights, Status.REFUSED),
        (lambda config, source: 1 / 0, Status.NOT_RUN),
    ],
)
def test_results(tmp_path, monkeypatch, prepare, status):
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    task = replace(fill_mask.TASK, prepare=prepare)
    *_, result = try_architecture(task, "distilbert", tmp_path)
    assert result.status is status


def test_a_tiny_config_keeps_a_layer_of_each_kind():
    config = next(tiny_configs("gemma3")).text_config
    assert config.num_hidden_layers == len(config.layer_types) <= 4
    assert set(config.layer_types) == {"sliding_attention", "full_attention"}
