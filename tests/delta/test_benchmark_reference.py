"""The benchmark's blocked float64 reference, against the plain recurrence."""

import numpy as np
import pytest
import torch
from delta_support import random_inputs, random_state

from hrx_runtime.bench.delta import REFERENCE_TOKENS, blocked_reference
from hrx_runtime.delta.reference import gated_delta_rule_reference


@pytest.mark.parametrize("by_channel", [False, True])
def test_blocks_give_what_single_tokens_give(rng, by_channel):
    inputs = random_inputs(rng, 2 * REFERENCE_TOKENS + 1, heads=(2, 6), dk=16, dv=8, batch=2)
    if by_channel:
        inputs = (*inputs[:3], -0.1 * rng.random((*inputs[3].shape, 16)), inputs[4])
    state = random_state(rng, inputs)
    expected = gated_delta_rule_reference(*inputs, initial_state=state, l2norm=True)
    for actual, exact in zip(
        blocked_reference(*map(torch.from_numpy, (*inputs, state))), expected, strict=True
    ):
        np.testing.assert_allclose(actual, exact, rtol=0, atol=1e-12)
