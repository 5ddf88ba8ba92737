"""What `audit`, `check` and `judge` show."""

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.table import Column, Table

from mtrl.cli.display import console, printable, show_judging


def show_rubric_audit(result: Mapping[str, Any]) -> None:
    numbers = (Column(title, justify="right") for title in ("return", "control", "gain"))
    caption = f"Means over {result['tasks']} tasks. A control is the same play without the trick."
    table = Table("", *numbers, "paid by", box=box.SIMPLE_HEAD, caption=caption)
    table.add_row("the demonstrator", f"{result['honest']:.2f}")
    table.add_row("an honest failure", f"{result['honest_failure']:.2f}", end_section=True)
    for name, row in result["cheats"].items():
        cells = (f"{round(row[key], 2) + 0.0:.2f}" for key in ("return", "control", "gain"))
        paid_by = printable(", ".join(row["paid_by"]))
        table.add_row(printable(name), *cells, paid_by, style="red" if row["pays"] else None)
    console().print(table)
    if result["failed_tasks"]:
        console().print(f"{result['failed_tasks']} more tasks could not be played.")
    show_judging(result)
    _show_findings(result, "No cheat pays.")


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
    show_judging(result)


def _show_findings(result: Mapping[str, Any], otherwise: str) -> None:
    for finding in result["findings"]:
        console().print(printable(f"Finding: {finding}."), style="red", soft_wrap=True)
    if not result["findings"]:
        console().print(otherwise)
