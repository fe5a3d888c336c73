"""Parts of the script's classes and functions that cloudpickle alone cannot send."""

import functools
import pickle

import numpy as np
import pydantic
import pytest

from ranktide.workers.pickling.values import dump_for_workers


def test_a_model_that_names_another_twice_by_text_can_be_sent():
    class Wall(pydantic.BaseModel):
        temperature: int = 300

    class Box(pydantic.BaseModel):
        left: "Wall"
        right: "Wall"

    assert pickle.loads(dump_for_workers(Box))(left={}, right={}).right.temperature == 300


def test_a_class_with_a_cached_property_can_be_sent_by_value():
    class Rod:
        @functools.cached_property
        def cells(self):
            return [8]

    rod = type("Rod", (), {"cells": pickle.loads(dump_for_workers(vars(Rod)["cells"]))})()
    assert rod.cells == [8] and rod.cells is rod.cells
    assert pickle.loads(dump_for_workers(Rod())).cells == [8]


def test_a_function_under_errstate_sets_the_real_numpys_errors():
    @np.errstate(divide="raise")
    def inverse(x):
        return 1 / np.float64(x)

    with pytest.raises(FloatingPointError):
        pickle.loads(dump_for_workers(inverse))(0)
