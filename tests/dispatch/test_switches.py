"""HRX_DISABLE and HRX_LOG."""

import numpy as np
import pytest
from delta_support import random_inputs
from support import random_qkv

import hrx_runtime as hrx
from hrx_runtime.dispatch.targets import HOPPER, target_for


@pytest.mark.parametrize(
    ("disabled", "named"),
    [
        ("attention_decode", "attention_decode"),
        ("rope, attention_decode_d64_float16", "attention_decode_d64_float16"),
        ("*_decode_d64_*", "attention_decode_d64_float16"),
    ],
)
def test_a_kernel_that_is_turned_off_gives_way(rng, monkeypatch, disabled, named):
    monkeypatch.setenv("HRX_DISABLE", disabled)
    plan = hrx.explain(hrx.attention, *random_qkv(rng, 1, 20))
    assert plan.kernels == ["attention_general"]
    assert plan.declined["attention_decode"] == f"HRX_DISABLE turns off {named}"


def test_it_reaches_calls_that_already_have_a_plan(monkeypatch):
    x = np.ones(4, np.float32)
    assert hrx.l2_norm(x, eps=0)[0] == 0.5
    monkeypatch.setenv("HRX_DISABLE", "row_norm")
    with pytest.raises(hrx.UnsupportedError, match="HRX_DISABLE turns off row_norm"):
        hrx.l2_norm(x, eps=0)
    monkeypatch.setenv("HRX_DISABLE", "")
    assert hrx.l2_norm(x, eps=0)[0] == 0.5


def test_a_misspelt_name_is_pointed_out(monkeypatch):
    monkeypatch.setenv("HRX_DISABLE", "row_nrom")
    with pytest.warns(UserWarning, match="'row_nrom', which names no kernel"):
        assert hrx.explain(hrx.l2_norm, np.ones(4, np.float32)).kernels == ["row_norm"]


def test_each_new_decision_is_logged_once(rng, monkeypatch, capsys):
    arrays = random_qkv(rng, 1, 20)
    monkeypatch.setenv("HRX_LOG", "0")
    hrx.attention(*arrays, scale=0.0123)
    assert not capsys.readouterr().err
    monkeypatch.setenv("HRX_LOG", "1")
    for _ in range(2):
        hrx.attention(*arrays, scale=0.0124)
    assert capsys.readouterr().err == f"hrx: {hrx.explain(hrx.attention, *arrays)}\n"


@pytest.mark.parametrize(
    ("disabled", "scan"),
    [
        ("", "delta_scan_split_d128"),
        ("*split*", "delta_scan_hopper_d128"),
        ("*hopper*", "delta_scan_split_d128"),
        ("*hopper* *split*", "delta_scan_d128"),
    ],
)
def test_without_hoppers_scan_prefill_takes_the_shared_one(rng, monkeypatch, disabled, scan):
    monkeypatch.setattr("hrx_runtime.dispatch.registry.target_of", lambda _: target_for(HOPPER))
    monkeypatch.setenv("HRX_DISABLE", disabled)
    plan = hrx.explain(hrx.gated_delta_rule, *random_inputs(rng, 64, dk=128))
    assert plan.kernels == ["delta_solve_d128", scan]
