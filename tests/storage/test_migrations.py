"""The chain of migrations, and the names that the migration to format 3 must leave unchanged."""

import numpy as np
import pytest

from acritic.storage import files, migrations
from acritic.storage.migrations import format_3


def test_a_file_passes_through_each_later_migration_in_order(monkeypatch, tmp_path):
    def make_migration(letter):
        return lambda metadata, arrays: (metadata | {"log": metadata["log"] + letter}, arrays)

    monkeypatch.setattr(migrations, "MIGRATIONS", [make_migration(letter) for letter in "abc"])
    monkeypatch.setattr(migrations, "FORMAT_VERSION", 4)
    (tmp_path / "file").write_text('{"format": 2, "log": ""}')
    assert files.read_json(tmp_path / "file") == {"format": 4, "log": "bc"}


@pytest.mark.parametrize(
    ("old_name", "expected"),
    [
        ("learner/tally.tally", "learner/metric_sums.tally"),
        ("engine/world.states.earned", "engine/unroll_state.env_states.earned"),
        ("engine/world.restarts.due", "engine/unroll_state.reset_state.needs_reset"),
        ("engine/info.world", "engine/info_sums.world"),
        ("best/statistics.penalties.best", "best/statistics.penalties.max_reward"),
    ],
)
def test_format_3_renames_only_the_fields_of_acritic(old_name, expected):
    _, arrays = format_3.migrate_file({"segments": []}, {old_name: np.zeros(1)})
    assert list(arrays) == [expected]


@pytest.mark.parametrize(
    "name",
    [
        "learner/state.tally",
        "learner/state.statistics.penalties.best",
        "learner/storage.written",
        "engine/acting.state.world.tick",
        "engine/memory.0.numbers",
        "engine/rows.record.1.numbers",
    ],
)
def test_format_3_keeps_the_fields_of_a_user_defined_algorithm(name):
    _, arrays = format_3.migrate_file({"segments": []}, {name: np.zeros(1)})
    assert list(arrays) == [name]


def test_format_3_renames_the_environment_properties_of_a_sweep():
    properties = {"copies": "ageing", "reach": 7, "seeding": "once"}
    record = {"options": {}, "examination": {"env": properties, "eval_env": None}}
    metadata, _ = format_3.migrate_file({"seeds": [0], "run": record}, {})
    assert metadata["run"]["examination"] == {
        "env": {"instance_relation": "nonstationary", "effective_horizon": 7, "seeding": "once"},
        "eval_env": None,
    }
