"""Results as tables for the terminal. Model and file text is shown as text, never as markup."""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TextIO

from rich import box
from rich.table import Column, Table
from rich.text import Text

from mtrl.runs.faults import in_words
from mtrl.runs.folder import CURVE, MODEL
from mtrl.runs.terminal import console, gain_text, titled_scores
from mtrl.text import printable

_RATES = ("success", "tool_use", "evidence", "exact_match", "f1", "output_used", "milestones")
_STAGES = {"base": "before warm-up", "warmup": "after warm-up"}
_json_stream: ContextVar[TextIO] = ContextVar("json_stream")


@contextmanager
def stdout_kept_for_json() -> Iterator[None]:
    """What an environment or a library prints meanwhile goes to stderr."""
    token = _json_stream.set(sys.stdout)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _json_stream.reset(token)


def show_json(result: Mapping[str, Any]) -> None:
    print(json.dumps(result, indent=2), file=_json_stream.get(sys.stdout))


def show_listing(listing: Mapping[str, Mapping[str, str]]) -> None:
    for kind, entries in listing.items():
        table = Table(kind.capitalize(), "", box=box.SIMPLE_HEAD)
        for name, description in entries.items():
            table.add_row(name, description)
        console().print(table)


def show_evaluation(result: Mapping[str, Any]) -> None:
    console().print(_scores_table(scores := titled_scores(result)))
    _show_faults(scores)
    if difference := gain_text(result):
        console().print(difference)
    if result.get("cost"):
        console().print(f"Cost: {result['cost']:.4g}.")
    _show_judging(result)


def _show_faults(columns: Mapping[str, Mapping[str, Any]]) -> None:
    for title, faults in columns.items():
        for line in in_words(faults):
            line = f"{title}: {line}" if len(columns) > 1 else line
            console().print(printable(line), style="yellow", soft_wrap=True)


def _show_judging(figures: Mapping[str, Any]) -> None:
    if "judge_calls" in figures:
        console().print(
            "The judges took {judge_calls:,} calls and {judge_tokens:,} tokens, at a cost of "
            "{judge_cost:.4g}; {judge_cached:,} more answers came from the cache.".format(**figures)
        )


def show_training(result: Mapping[str, Any]) -> None:
    titles = _STAGES | {"final": f"after {result['trainer']}"}
    out = console()
    scores = {titles[name]: score for name, score in result["scores"].items()}
    out.print(_scores_table(scores))
    _show_faults(scores | {"in training": result["faults"]})
    if "chosen_step" in result:
        out.print(f"The model is that of step {result['chosen_step']}, the best on validation.")
    if gain := gain_text(result):
        out.print(gain)
    if (imitated := result["imitated"])["tokens"]:
        share = imitated["tokens"] / (imitated["tokens"] + result["tokens"])
        out.print(
            f"The model also imitated demonstrations, {imitated['groups']:,} of them for groups "
            f"that failed. They were {share:.0%} of the tokens."
        )
    _show_judging(result)
    folder = Path(result["out"])
    out.print(f"Model: {folder / MODEL}\nCurve: {folder / CURVE}", soft_wrap=True)


def show_rendering(result: Mapping[str, Any]) -> None:
    """Where there is no colour, brackets mark the trained tokens."""
    out, text = console(), Text()
    marks = ("", "") if out.color_system and not out.no_color else ("⟦", "⟧")
    for turn in result["turns"]:
        text.append(printable(turn["prompt"]), "dim")
        sampled = printable(turn["sampled"])
        text.append(*((sampled.join(marks), "bold green") if turn["trained"] else (sampled, "dim")))
    out.print(text, soft_wrap=True)
    trained = sum(turn["sampled_tokens"] for turn in result["turns"] if turn["trained"])
    total = sum(turn["prompt_tokens"] + turn["sampled_tokens"] for turn in result["turns"])
    form = "mtrl's tags" if result["tool_format"] == "tags" else "the model's own format"
    shown = "between ⟦ and ⟧" if marks[0] else "in green"
    out.print(f"\nThis is in {form}. {trained:,} of {total:,} tokens are trained, shown {shown}.")


def show_comparison(result: Mapping[str, Any]) -> None:
    from mtrl.comparison import report  # matplotlib is slow to import

    out, folder = console(), Path(result["out"])
    for half in (slice(1, 3), slice(3, None)):  # the whole is too wide for a terminal
        titles, *rows = ([row[0], *row[half]] for row in report.table(result))
        table = Table(*(Column(title, overflow="fold") for title in titles), box=box.SIMPLE_HEAD)
        for row in rows:
            table.add_row(*map(printable, row))
        out.print(table)
    out.print(*map(printable, report.notes(result)), sep="\n")
    out.print(f"Table: {folder / report.TABLE}\nCurves: {folder / report.PICTURE}", soft_wrap=True)


def show_crossplay(result: Mapping[str, Any]) -> None:
    numbers = [str(number) for number, _ in enumerate(result["players"], 1)]
    caption = "Success on {episodes} tasks, the {roles[0]} by row and the {roles[1]} by column"
    table = Table(Column(overflow="fold"), *numbers, box=box.SIMPLE_HEAD)
    for number, player, row in zip(numbers, result["players"], result["success"], strict=True):
        table.add_row(printable(f"{number} {player}"), *(f"{rate:.0%}" for rate in row))
    console().print(table, caption.format(**result) + ".")
    if result["apart"] is not None:
        console().print(
            "With their own partner {together:.1%}, with another {apart:.1%}.".format(**result)
        )


def _scores_table(columns: Mapping[str, Mapping[str, Any]]) -> Table:
    first = next(iter(columns.values()))
    caption = f"{first.get('tasks', first['episodes'])} tasks; 95% intervals in brackets"
    table = Table("", *columns, box=box.SIMPLE_HEAD, caption=caption)
    for name in first["intervals"]:
        table.add_row(name.replace("_", " "), *(_cell(name, score) for score in columns.values()))
    for k in list(first.get("pass_at", ()))[1:]:
        table.add_row(f"pass@{k}", *(f"{s['pass_at'].get(k, 0):.1%}" for s in columns.values()))
    for kind in first["success_by_kind"]:
        rates = (score["success_by_kind"].get(kind) for score in columns.values())
        table.add_row(
            printable(f"success, {kind}"), *("" if r is None else f"{r:.0%}" for r in rates)
        )
    for env in first.get("by_env", ()):
        cells = (_cell("success", score["by_env"].get(env, {})) for score in columns.values())
        table.add_row(f"success, {env}", *cells)
    for role in first.get("roles", ()):
        rewards = (score["roles"].get(role, {}).get("reward", 0) for score in columns.values())
        table.add_row(f"reward, {role}", *(f"{reward:.2f}" for reward in rewards))
    if any(score["failed_episodes"] for score in columns.values()):
        table.add_row("not scored", *(str(score["failed_episodes"]) for score in columns.values()))
    return table


def _cell(name: str, score: Mapping[str, Any]) -> str:
    if name not in score:
        return ""
    mean, (low, high) = score[name], score["intervals"][name]
    if name in _RATES or name.endswith("_rate"):
        return f"{mean:.1%} [{100 * low:.0f}, {100 * high:.0f}]"
    digits = 0 if abs(mean) >= 10 else 2
    return f"{mean:.{digits}f} [{low:.{digits}f}, {high:.{digits}f}]"


def show_rubric_audit(result: Mapping[str, Any]) -> None:
    numbers = (Column(title, justify="right") for title in ("return", "control", "gain"))
    caption = (
        f"Means over {result['tasks']} tasks. A control is the same episode without the trick."
    )
    table = Table("", *numbers, "rewarded by", box=box.SIMPLE_HEAD, caption=caption)
    table.add_row("the expert", f"{result['honest']:.2f}")
    table.add_row("an honest failure", f"{result['honest_failure']:.2f}", end_section=True)
    for name, row in result["cheats"].items():
        cells = (f"{round(row[key], 2) + 0.0:.2f}" for key in ("return", "control", "gain"))
        paid_by = printable(", ".join(row["paid_by"]))
        table.add_row(printable(name), *cells, paid_by, style="red" if row["pays"] else None)
    console().print(table)
    line = "The best constant answer solves {solved} of {tasks} tasks."
    console().print(line.format(**result["commonest_answer"]))
    if result["failed_tasks"]:
        console().print(f"{result['failed_tasks']} more tasks could not be run.")
    _show_judging(result)
    _show_findings(result, "No cheat is rewarded.")


def show_checks(result: Mapping[str, Any]) -> None:
    for name, problems in result["checks"].items():
        console().print(
            f"{'FAILED' if problems else 'ok':<6}  {name}", style="red" if problems else None
        )
        for problem in problems:
            console().print(printable(f"        {problem}"), soft_wrap=True)


def show_run_audit(result: Mapping[str, Any]) -> None:
    caption = f"{result['episodes']:,} episodes"
    table = Table("", "first third", "last third", box=box.SIMPLE_HEAD, caption=caption)
    for name, sign in result["signs"].items():
        table.add_row(name.replace("_", " "), f"{sign['early']:.1%}", f"{sign['late']:.1%}")
    table.add_row("reward", *(f"{result['reward'][third]:.2f}" for third in ("early", "late")))
    out = console()
    out.print(table)
    _show_findings(result, "Nothing stands out.")
    for suspect in result["worst"][:3]:
        signs = ", ".join(suspect["signs"]).replace("_", " ")
        out.print(printable(f"Among the worst: {suspect['where']} ({signs})"), soft_wrap=True)
    out.print(printable(f"Curves and episodes: {result['page']}"), soft_wrap=True)


def show_accuracy(result: Mapping[str, Any]) -> None:
    def number(key: str) -> str:
        return "undefined" if result[key] is None else f"{result[key]:.2f}"

    interval = ", ".join(f"{bound:.2f}" for bound in result["auc_interval"] or ())
    table = Table(printable(result["part"]), printable(result["model"]), box=box.SIMPLE_HEAD)
    table.add_row("cases", f"{result['cases']:,}, {result['share_of_yes']:.0%} of them yes")
    table.add_row("missing", str(result["missing"]))
    table.add_row("agreement", f"{result['agreement']:.1%}")
    table.add_row("AUC", f"{number('auc')} [{interval}]")
    table.add_row(
        f"AUC on the {result['asked']:,} that needed the model", number("auc_where_asked")
    )
    table.add_row("calibration error", number("calibration_error"))
    table.add_row("Brier score", number("brier"))
    table.add_row("length bias", number("length_bias"))
    console().print(table)
    _show_judging(result)


def _show_findings(result: Mapping[str, Any], otherwise: str) -> None:
    for finding in result["findings"]:
        console().print(printable(f"Finding: {finding}."), style="red", soft_wrap=True)
    if not result["findings"]:
        console().print(otherwise)
