"""Each logger writes through its real client, and is read back the way that its users' tools read it."""

import csv
import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from toys import Clocked, Counter, metrics

from paceline import Callback, Evaluation, Logger, PacelineError, Trainer
from paceline.train.loggers.terminal import Curve

ODD_NAME = '=SUM(A1), "é"\n/../x'


def from_rows(rows):
    series = {}
    for row in rows:
        for name, value in row.items():
            if value != "":
                series.setdefault(name, []).append((int(row["steps"]), float(value)))
    return series


def read_csv(out):
    with Path(out, "metrics.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert all(name[0].isalpha() for name in rows[0])
    return from_rows(rows)


def read_tensorboard(out):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(f"{out}/tensorboard").Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def read_wandb(out):
    from wandb.proto.wandb_internal_pb2 import Record

    rows, ids = [], set()
    for path in sorted(Path(out).glob("wandb/offline-run-*/*.wandb")):
        data, position, payload = path.read_bytes(), 7, b""
        assert b"secret" not in data
        while position + 7 <= len(data):  # LevelDB's log format: blocks of 32 KiB, holding pieces of records.
            if 32768 - position % 32768 < 7:
                position += 32768 - position % 32768
            size, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
            payload, position = payload + data[position + 7 : position + 7 + size], position + 7 + size
            if kind in (1, 4):
                record, payload = Record.FromString(payload), b""
                ids.add(record.run.run_id)
                if row := {
                    item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item
                }:
                    rows.append(
                        {name: value for name, value in row.items() if name[0] != "_"} | {"steps": row["_step"]}
                    )
    assert len(ids - {""}) == 1
    return from_rows(rows)


def read_mlflow(out):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{Path(out).absolute()}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("paceline").experiment_id])
    assert run.info.status == "FINISHED" and run.data.params["rollout"] == "2"
    history = {name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics}
    return {name: sorted((point.step, point.value) for point in points) for name, points in history.items()}


READERS = {
    "jsonl": lambda out: from_rows(metrics(out)),
    "csv": read_csv,
    "tensorboard": read_tensorboard,
    "wandb": read_wandb,
    "mlflow": read_mlflow,
}


class Late(Callback):
    """Logs nothing until each copy's second episode, which ends in round 3."""

    ended = 0

    def on_episode_end(self, episode):
        self.ended += not episode.evaluating
        if self.ended > 3 and not episode.evaluating:
            for value in ([1, 3], [np.float32(8)], [])[episode.env]:
                episode.log("late", value)
            episode.log(ODD_NAME, 77)

    def transform(self, batch):
        batch["reward"] = np.sign(batch["reward"])
        return batch

    def state(self):
        return self.ended

    def restore(self, state):
        self.ended = state


def guarded(token):
    return Counter([10, -3, 5])


@pytest.mark.parametrize("name", READERS)
def test_s1_s2_s3_every_logger_has_the_true_figures_across_a_resume(name):
    options = {"envs": 3, "evaluation": Evaluation(12, 2), "out": "run", "resume": True, "loggers": [name]}
    for steps in (12, 24):
        with Trainer(Clocked(2), guarded, env_kwargs={"token": "secret"}, callbacks=Late(), **options) as trainer:
            trainer.train(steps)
    series = READERS[name]("run")
    assert series["collected/episodes"] == [(6, 0), (12, 3), (18, 3), (24, 0)]
    assert series["collected/return_mean"] == [(12, 12), (18, 12)]
    assert series["evaluation/return_mean"] == [(0, 12), (12, 12), (24, 12)]
    assert [series[f"collected/metrics/late/{figure}"] for figure in ("mean", "min", "max")] == [
        [(18, 5)],
        [(18, 2)],
        [(18, 8)],
    ]
    assert list(series.values()).count([(18, 77)]) == 3


@pytest.mark.parametrize("name", ["csv", "tensorboard", "mlflow"])
def test_steps_lost_in_a_crash_are_not_doubled(name):
    def train(steps):
        with Trainer(Clocked(2), Counter, envs=1, out="run", resume=True, loggers=[name]) as trainer:
            trainer.train(steps)

    train(4), train(8)
    max(Path("run/checkpoints").iterdir()).unlink()
    train(10)
    assert [step for step, _ in READERS[name]("run")["losses/rows"]] == [2, 4, 6, 8, 10]


def test_a_users_logger_gets_each_report_and_must_be_passed_again():
    class Mine(Logger):
        def write(self, report):
            written.append(report)

    written = []
    assert list(Trainer(Clocked(), Counter, out="run", loggers=Mine()).iterate(64)) == written
    with pytest.raises(PacelineError, match="your own logger, Mine"):
        Trainer.resume("run", Counter, algorithm=Clocked())


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(PacelineError, match=r'pip install ".\[wandb\]"'):
        Trainer(Clocked(), Counter, out="run", loggers="wandb")


def test_the_terminal_gets_plain_lines_when_redirected(capsys):
    Trainer(Clocked(1), Counter, envs=1).train(2)
    Trainer(Clocked(1), Counter, envs=1, evaluation=Evaluation(6)).train(6)
    out, errors = capsys.readouterr()
    unfinished, before, after = errors.splitlines()
    assert not out and "\x1b" not in errors and "return" not in unfinished
    assert before == "step 0 of 6, evaluation 3"
    assert all(part in after for part in ("step 6 of 6", "steps/s", "0:00:00 left", "return 3"))


def test_a_real_terminal_gets_a_bar_and_a_curve(monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")

    def env():
        return Counter()

    env.__name__ = "[red]maze[/blue]"
    Trainer(Clocked(), env).train(96)
    assert all(part in screen.getvalue() for part in ("━", "▁▁▁", "steps/s", "left", "[red]maze[/blue]"))


def test_the_curve_spans_the_whole_run_in_bounded_space():
    curve = Curve()
    for value in range(10_000):
        curve.add(value)
    assert 24 <= len(str(curve)) < 48 and list(str(curve)) == sorted(str(curve)) and str(curve)[-1] == "█"
