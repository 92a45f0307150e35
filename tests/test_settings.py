"""Declaring and storing settings, and their generated reference page."""

import runpy
from pathlib import Path

import pytest

import acritic
from acritic import registry

DOCS = Path(__file__).parents[1] / "docs"


def test_subclass_changes_a_default_without_an_annotation():
    class ShortHorizonSAC(acritic.SAC):
        gamma = 0.5

    assert ShortHorizonSAC().gamma == 0.5
    with pytest.raises(acritic.AcriticError, match="at most 1"):
        ShortHorizonSAC(gamma=2)


def test_setting_that_is_an_object_must_match_the_stored_one():
    class Weighted(acritic.A2C):
        weights: tuple = (1.0, 1.0)

    stored = registry.serialise_algorithm(Weighted(weights=(5.0, 0.0), gamma=0.5))
    assert registry.deserialise_algorithm(stored, Weighted(weights=(5.0, 0.0))).gamma == 0.5
    with pytest.raises(acritic.AcriticError, match=r"weights, '\(5.0, 0.0\)'"):
        registry.deserialise_algorithm(stored, Weighted)


def test_settings_page_is_up_to_date():
    page = runpy.run_path(str(DOCS / "generate_settings.py"))["build_page"]()
    assert "| `tau` | `0.02` | `0.005` | number, > 0, ≤ 1 |" in page
    is_current = (DOCS / "settings.md").read_text(encoding="utf-8") == page
    assert is_current, "docs/settings.md is stale. Run `python docs/generate_settings.py`."
