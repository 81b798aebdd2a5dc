"""The rows are not tied to one kind of loop: turns fit them."""

import numpy as np
from gymnasium.spaces import Discrete
from toys import LINE

from paceline import Spaces
from paceline.data.recorder import Recorder
from paceline.data.trajectory import arrange, to_trajectory


def test_m1_a_turn_closes_at_the_same_agents_next_observation():
    spaces, a, b = Spaces(LINE, Discrete(2)), [0], [1]
    recorder = Recorder(spaces, 2)
    recorder.started(0, [10])
    recorder.acted(a, 0, 0, 0)
    recorder.started(1, [20])
    recorder.acted(b, 1, 1, 0)
    assert recorder.observed(a, [2], [[11]], [False], [False]) == []
    recorder.acted(a, 1, 1, 0)
    early = recorder.take().rows  # A round may end here, with both agents' rows open.
    assert recorder.observed(a + b, [1, -1], [[12], [21]], [True, True], [False, False]) == [0, 1]
    late, returns, _ = recorder.take()
    rows = to_trajectory(*arrange(np.concatenate([early, late]), 2, 1), spaces)
    assert returns == [3, -1] and rows.valid.T.tolist() == [[True, True], [True, False]]
    assert rows.reward.T[rows.valid.T].tolist() == [2, 1, -1]
    assert rows.next_observation[..., 0].T[rows.valid.T].tolist() == [11, 12, 21]
    assert rows.terminated.T[rows.valid.T].tolist() == [False, True, True]
