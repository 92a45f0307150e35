"""`compare`: grouping, ranking and reporting stored runs."""

import json
import re
import shutil
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pytest
from support.studies import write_run, write_runs

import acritic
from acritic.cli.main import main
from acritic.storage.migrations import FORMAT_VERSION
from acritic.studies.compare import charts


def get_methods_by_name(ranking):
    return {method.name: method for method in ranking.methods}


def test_only_a_significant_difference_is_reported_as_better(tmp_path):
    sac = write_runs(tmp_path / "sac", [10, 11, 12, 13, 90])
    td3 = write_runs(tmp_path / "td3", [1, 2, 3, 4, 5], algorithm="td3")
    ddpg = write_runs(tmp_path / "ddpg", [1, 2, 3, 11.5, 20], algorithm="ddpg")
    significant = acritic.compare(td3, sac)
    assert [(each.name, each.iqm) for each in significant.tasks[0].methods] == [
        ("sac", 12),
        ("td3", 3),
    ]
    assert "sac is better than td3 (probability of improvement 1.00, p = 0.0079)" in str(
        significant
    )
    insignificant = str(acritic.compare([ddpg, sac]))
    assert "can't separate sac from ddpg (probability of improvement 0.76" in insignificant


@pytest.mark.parametrize("seed_count", [1, 2, 3])
def test_three_seeds_give_no_significance_and_no_interval(tmp_path, seed_count):
    write_runs(tmp_path / "a", 1000 + np.arange(seed_count))
    write_runs(tmp_path / "b", np.arange(seed_count), algorithm="td3")
    result = acritic.compare(tmp_path)
    assert [each.interval for each in result.tasks[0].methods] == [None, None]
    assert "can't separate" in str(result) and "under 4 seeds" in str(result)


def test_p_values_are_corrected_for_the_number_of_pairs(tmp_path):
    for index in range(3):
        write_runs(tmp_path / str(index), 10 * index + np.arange(4), width=index)
    assert acritic.compare(tmp_path / "0", tmp_path / "2").tasks[0].pairs[0].separated
    result = acritic.compare(tmp_path)
    assert "can't separate it from sac width=0" in str(result)
    pairs = result.tasks[0].pairs
    assert [(pair.p_value, pair.separated) for pair in pairs] == [
        (pytest.approx(6 / 70), False)
    ] * 3


def test_runs_are_grouped_by_settings_not_by_directory(tmp_path):
    for seed, gamma in enumerate([0.9, 0.99, 0.9]):
        write_run(tmp_path / "mixed" / str(seed), seed, seed, gamma=gamma)
    write_run(tmp_path / "elsewhere", 7, 1, gamma=0.99)
    write_run(tmp_path / "heavy", 0, 1, kwargs={"g": 20})
    result = acritic.compare(tmp_path)
    plain, heavy = result.tasks
    seeds = {
        name: [run.seed for run in each.runs] for name, each in get_methods_by_name(plain).items()
    }
    assert seeds == {"sac gamma=0.9": [0, 2], "sac gamma=0.99": [1, 7]}
    assert [row[0] for row in plain.list_differing_settings()] == ["gamma"]
    assert heavy.title == "Task-v0 (g=20)"


def test_failed_seed_counts_as_the_worst_score_and_unfinished_seed_is_listed(tmp_path):
    sac = write_runs(tmp_path / "sac", [10, 20])
    write_run(sac / "seed-2", 2, 99.0, status="failed")
    write_run(sac / "seed-3", 3, 77.0, status="interrupted")
    write_run(sac / "seed-4", 4, None, status=None)
    write_runs(tmp_path / "td3", [3, 4], algorithm="td3")
    result = acritic.compare(tmp_path)
    (ranking,) = result.tasks
    assert get_methods_by_name(ranking)["sac"].iqm == (10 + 20 + 3) / 3
    assert ranking.pairs[0].probability == pytest.approx(4 / 6)
    for fragment in ("5 (1 failed, 2 unfinished)", "sac, seed 2: failed", "seed 3, 4: unfinished"):
        assert fragment in str(result)


def test_methods_without_a_score_have_no_iqm(tmp_path):
    write_run(tmp_path / "a", 0, None, status="failed")
    write_run(tmp_path / "b", 0, None, status=None, algorithm="td3")
    write_run(tmp_path / "c", 0, None, status=None, task="Other-v0")
    result = acritic.compare(tmp_path, out=tmp_path / "report.html")
    assert [each.iqm for ranking in result.rankings for each in ranking.methods] == [None] * 4
    json.dumps(result.describe(), allow_nan=False)


def test_early_stops_and_unequal_budgets_are_noted(tmp_path):
    write_runs(tmp_path / "a", [5, 6], status="stop_at", stop_at=5)
    write_runs(tmp_path / "b", [7, 8], algorithm="td3", steps=20_000)
    text = str(acritic.compare(tmp_path))
    assert "td3 steps=20000" in text and "different numbers of steps" in text
    assert "seed 0, 1: ended on reaching stop_at" in text


def test_repeated_seed_counts_once(tmp_path):
    runs = write_runs(tmp_path / "a", [1, 2, 3])
    shutil.copytree(runs, tmp_path / "duplicate")
    result = acritic.compare(runs, runs / "seed-0", tmp_path / "duplicate")
    assert [len(each.runs) for each in result.tasks[0].methods] == [3]
    assert "seed 0, 1, 2: given more than once" in str(result)


def test_repeated_seeds_with_other_scores_are_another_method(tmp_path):
    result = acritic.compare(
        write_runs(tmp_path / "v1", [1, 2]), write_runs(tmp_path / "v2", [7, 8])
    )
    assert [each.iqm for each in result.tasks[0].methods] == [7.5, 1.5]
    assert "something differs that isn't recorded" in str(result)


def test_overall_ranking_is_invariant_to_reward_scale(tmp_path):
    def rank_overall(scale):
        root = tmp_path / str(scale)
        for task, factor, width in (("A", 1, 64), ("B", scale, 128)):  # as auto might choose
            sac, td3 = ([6, 7, 8, 9, 10], [0, 1, 2, 3, 4]) if task == "A" else ([0, 2] * 3, [1] * 6)
            write_runs(root / task / "s", factor * np.array(sac), task=task, width=width)
            write_runs(root / task / "t", factor * np.array(td3), task=task, algorithm="td3")
        write_runs(root / "single", [5], task="A", algorithm="ppo")
        return acritic.compare(root).overall

    small, large = rank_overall(1), rank_overall(1000)
    assert list(get_methods_by_name(large)) == ["sac", "td3"]
    assert [each.iqm for each in large.methods] == pytest.approx(
        [each.iqm for each in small.methods]
    )
    assert large.pairs[0].probability == 0.75
    assert "sac differs from task to task in width." in large.notes
    assert "Omitted, as not run on every task: ppo." in large.notes


def test_sweep_manifest_gives_auto_settings_and_missing_seeds(tmp_path):
    for task, width in (("A", 64), ("B", 128)):
        metadata = write_run(tmp_path / task / "auto" / "seed-0", 0, 1.0, task=task, width=width)
        content = {"format": 1, "seeds": [0, 1], "automatic": ["width"], "run": metadata}
        (tmp_path / task / "auto" / "set.json").write_text(json.dumps(content))
        write_runs(tmp_path / task / "wide", [2], task=task, width=256)
    result = acritic.compare(tmp_path)
    assert list(get_methods_by_name(result.overall)) == ["sac width=256", "sac width=auto"]
    assert "sac width=64, seed 1: unfinished" in str(result)


def test_curve_is_the_iqm_of_its_runs_and_ends_at_the_final_score(tmp_path):
    runs = write_runs(tmp_path, [8, 16, 24, 800])
    write_run(runs / "seed-4", 4, None, status="failed")
    (ranking,) = acritic.compare(runs).tasks
    curve = charts.aggregate_curves(ranking.methods[0], charts.STEPS_ROW, ranking.failure_score)
    assert curve.iqm[-1] == ranking.methods[0].iqm == 16
    first = 1 - 0.95**3
    assert (curve.x[0], curve.iqm[0]) == pytest.approx((500, (16 * first + 24 * first + 8) / 3))
    assert (curve.low <= curve.iqm).all() and (curve.iqm < curve.high).all()
    by_time = charts.aggregate_curves(ranking.methods[0], charts.SECONDS_ROW, ranking.failure_score)
    assert (by_time.x[0], by_time.x[-1]) == pytest.approx((0.05 * 24.5, 26))


class ParsedHtml(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)


def test_report_is_self_contained_and_escapes_names(tmp_path, capsys):
    markup = '</style><script>alert(1)</script><img src="x" onerror=1>'
    for index in range(12):
        options = {"algorithm": markup, "task": markup + "\x1b[2J", markup: f"{markup}{index}"}
        write_runs(tmp_path / str(index), index + np.arange(5), **options)
    main(["compare", str(tmp_path), "--out", str(tmp_path / "new" / "report.html")])
    assert "\x1b" not in capsys.readouterr().out
    text = (tmp_path / "new" / "report.html").read_text()
    page = ParsedHtml(text)
    assert not {"script", "img"} & set(page.tags) and markup in page.texts
    assert [value for name, value in page.attributes if name in ("href", "src")] == ["data:,"]
    assert not re.search(r"https?:|url\(|@import|\bnan\b", text)
    for index in range(12):  # a band and a line, in each of two charts
        assert page.attributes.count(("class", f"curve m{index}")) == 4


def test_report_plots_scores_to_scale_and_ignores_the_user_style(tmp_path):
    write_runs(tmp_path / "a", [10, 20, 30])
    write_runs(tmp_path / "b", [0, 5, 10], algorithm="$\\nonsense$ 漢")
    result = acritic.compare(tmp_path, out=tmp_path / "plain.html")
    with matplotlib.rc_context({"text.usetex": True, "axes.formatter.use_mathtext": True}):
        result.save(tmp_path / "styled.html")
    text = (tmp_path / "plain.html").read_text(encoding="utf-8")
    assert text == (tmp_path / "styled.html").read_text(encoding="utf-8")
    assert {"$\\nonsense$ 漢", "environment steps", "10k"} <= set(ParsedHtml(text).texts)
    strips = "".join(re.findall(r'<svg class="strip".*?</svg>', text, re.DOTALL))
    dots = np.array(re.findall(r'<use [^>]* x="([\d.]+)"', strips), float)
    assert 30 * (dots - dots.min()) / np.ptp(dots) == pytest.approx([10, 20, 30, 0, 5, 10])


def test_json_is_the_only_standard_output(tmp_path, capsys):
    write_runs(tmp_path / "a", [1, 2, 3, 4, 50])
    main(["compare", str(tmp_path), "--json", "--out", str(tmp_path / "r.html")])
    (method,) = json.loads(capsys.readouterr().out)["tasks"][0]["methods"]
    assert method["iqm"] == 3 and [run["score"] for run in method["runs"]] == [1, 2, 3, 4, 50]


def write_scored_run(path, mean, lengths, cut=0, terminated=None, seed=0, **options):
    """Write a run whose selected policy scored far more than its final one."""
    metadata = write_run(path / f"seed-{seed}", seed, mean, **options)
    final = {"mean": mean, "lengths": lengths, "cut": cut, "terminated": terminated}
    metadata["result"] |= {"score": final | {"mean": 1e6}, "final_score": final}
    (path / f"seed-{seed}" / "run.json").write_text(
        json.dumps(metadata | {"format": FORMAT_VERSION})
    )


def test_scores_are_from_the_final_policy_and_include_episode_statistics(tmp_path):
    write_scored_run(tmp_path / "a", 3.0, [10, 30], terminated=0.5)
    write_scored_run(tmp_path / "a", 5.0, [50, 50], terminated=0.0, seed=1)
    write_scored_run(tmp_path / "b", 1.0, [7], algorithm="td3")
    result = acritic.compare(tmp_path, out=tmp_path / "report.html")
    header, sac, td3 = (line.split()[-2:] for line in str(result).splitlines()[1:4])
    assert (header, sac, td3) == (["length", "terminated"], ["35.0", "25%"], ["7", "-"])
    assert {*header, *sac} <= set(ParsedHtml((tmp_path / "report.html").read_text()).texts)
    first, second = json.loads(json.dumps(result.describe()))["tasks"][0]["methods"]
    assert (first["iqm"], first["mean_length"], first["terminated"]) == (4, 35, 0.25)
    assert [(run["mean_length"], run["terminated"]) for run in first["runs"]] == [
        (20, 0.5),
        (50, 0),
    ]
    assert second["terminated"] is None


def test_scores_truncated_at_different_lengths_are_not_compared_or_pooled(tmp_path):
    for seed in range(5):  # equally good policies, with a reward of 1 per step
        write_scored_run(tmp_path / "a", 1000.0, [1000], 1, seed=seed)
        write_scored_run(tmp_path / "b", 3000.0, [3000], seed=seed, algorithm="td3")
    write_scored_run(tmp_path / "a", 2000.0, [2000], 1, seed=5)
    write_scored_run(tmp_path / "a", 40.0, [40], seed=6)
    write_runs(tmp_path / "c", [1], task="Other-v0")
    result = acritic.compare(tmp_path, out=tmp_path / "report.html")
    assert [
        (ranking.title, [len(each.runs) for each in ranking.methods]) for ranking in result.rankings
    ] == [
        ("Task-v0, whole episodes", [5]),
        ("Task-v0, episodes truncated at 2,000 steps", [1]),
        ("Task-v0, episodes truncated at 1,000 steps", [6]),
        ("Other-v0", [1]),
    ]
    assert "better" not in str(result) and "--eval-max-steps" in str(result)


def test_complete_episodes_within_the_limit_are_compared_with_truncated_ones(tmp_path):
    for seed in range(4):
        write_scored_run(tmp_path / "a", 990.0, [980, 1000], 1, seed=seed)
        write_scored_run(tmp_path / "b", 510.0, [20, 1000], seed=seed, algorithm="td3")
    text = str(acritic.compare(tmp_path))
    assert "sac is better than td3" in text
    assert (
        "sac, seed 0, 1, 2, 3: some episodes didn't end, and were truncated at 1,000 steps" in text
    )


def reverse_rows(text):
    header, *rows = text.splitlines()
    return "\n".join([header, *reversed(rows), ",,", ""])


READABLE_EDITS = {
    "Excel's UTF-8": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "carriage returns": lambda text: text.replace("\n", "\r"),
    "no last line break": str.strip,
    "sorted, with an empty row": reverse_rows,
}
UNREADABLE_EDITS = {
    "semicolons": lambda text: text.replace(",", ";").replace(".", ","),
    "a renamed column": lambda text: text.replace("eval_return", "Return"),
    "a row of means": lambda text: text + "mean,1,2\n",
    "a row pasted twice": lambda text: text + "500,1,2\n",
    "only the first rows": lambda text: "".join(text.splitlines(True)[:5]),
    "an empty file": lambda text: "",
}


@pytest.mark.parametrize("edit_name", READABLE_EDITS | UNREADABLE_EDITS)
def test_metrics_saved_by_a_spreadsheet_are_read_correctly_or_reported(edit_name, tmp_path):
    file = write_runs(tmp_path, [8, 16]) / "seed-0" / "metrics.csv"
    before = acritic.compare(tmp_path).tasks[0].methods[0].runs[0].curve
    file.write_bytes((READABLE_EDITS | UNREADABLE_EDITS)[edit_name](file.read_text()).encode())
    result = acritic.compare(tmp_path)
    (method,) = result.tasks[0].methods
    assert method.iqm == 12 and (str(file.relative_to(tmp_path)) in str(result)) == (
        edit_name in UNREADABLE_EDITS
    )
    np.testing.assert_equal(
        method.runs[0].curve, before if edit_name in READABLE_EDITS else before[:, :0]
    )


def test_invalid_sources_and_outputs_are_rejected(tmp_path):
    for source, fragment in (
        (tmp_path, "no runs in"),
        (tmp_path / "x", "no directory"),
        (3, "takes"),
    ):
        with pytest.raises(acritic.AcriticError, match=fragment):
            acritic.compare(source)
    write_run(tmp_path / "a", 0, 1.0)
    with pytest.raises(acritic.AcriticError, match="web page"):
        acritic.compare(tmp_path, out=tmp_path / "a" / "run.json")
    write_run(tmp_path / "b", 1, None)
    with pytest.raises(acritic.AcriticError, match=r"run\.json is damaged"):
        acritic.compare(tmp_path)
