"""The number of concurrent runs that an environment allows."""

import gymnasium

from acritic.studies.execution.job_factory import JobFactory
from acritic.training.prepared_run import RunSources


def test_runs_on_an_instance_are_sequential_unless_jobs_is_given():
    from_instance, from_id = (
        JobFactory.from_settings(RunSources("a2c", env), {}, is_remote=False)
        for env in (gymnasium.make("CartPole-v1"), "CartPole-v1")
    )
    assert from_instance.resolve_job_limit(None) == 1
    assert from_instance.resolve_job_limit(3) == 3
    assert from_id.resolve_job_limit(None) is None
