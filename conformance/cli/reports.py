"""`conformance report`, `diff` and `history`: views of stored reports."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from conformance.cli.options import AsJson, MarkdownFile, SkuFiles, print_json, refuse_to_overwrite, write_text
from conformance.reporting import history as nightly_history
from conformance.reporting import markdown, terminal
from conformance.reporting.acceptance import accepted, read_acceptances
from conformance.reporting.diff import diff_all
from conformance.reporting.document import outline, summary
from conformance.reporting.shards import read_nights, read_runs
from conformance.reporting.store import report_files
from conformance.reporting.summary import Fleet
from conformance.skus.loading import load_registry


def report(
    paths: Annotated[list[Path], typer.Argument(help="Report files, or folders of them.")],
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a web page that needs no other file.")
    ] = None,
    markdown_file: MarkdownFile = None,
    skus: SkuFiles = None,
) -> None:
    """Show the results and the tolerances in stored reports."""
    fleet = Fleet.of(read_runs(paths), load_registry(skus or ()))
    for target in (html, markdown_file):
        refuse_to_overwrite(target, report_files(paths))
    if html:
        from conformance.reporting.html import render  # matplotlib is slow to import

        write_text(html, render(fleet))
    if markdown_file:
        write_text(markdown_file, markdown.render(summary(fleet, 8)))
    if not html and not markdown_file:
        terminal.show(outline(fleet, 3))


def diff(
    old: Annotated[Path, typer.Argument(help="The earlier report, or a folder of them.")],
    new: Annotated[Path, typer.Argument(help="The later report, or a folder of them.")],
    accept: Annotated[Path | None, typer.Option(metavar="FILE", help="A YAML file of changes that you accept.")] = None,
    markdown_file: MarkdownFile = None,
    as_json: AsJson = False,
) -> None:
    """Compare two reports, or two folders of them. Exits 1 on a regression."""
    before, after = list(read_runs([old])), list(read_runs([new]))
    refuse_to_overwrite(markdown_file, report_files([old, new]))
    diffs = diff_all(before, after)
    if accept:
        diffs = [accepted(each, read_acceptances(accept)) for each in diffs]
    blocks = [block for each in diffs for block in each.blocks()]
    if markdown_file:
        write_text(markdown_file, markdown.render(blocks))
    if as_json:
        print_json([asdict(each) for each in diffs])
    elif not markdown_file:
        terminal.show(blocks)
    raise typer.Exit(int(any(each.regressions for each in diffs)))


def history(
    paths: Annotated[list[Path], typer.Argument(help="Folders of nightly reports.")],
    markdown_file: MarkdownFile = None,
    as_json: AsJson = False,
) -> None:
    """Find the night on which each case first failed.

    It also lists the library versions that changed on that night.
    """
    reports = list(read_nights(paths))
    refuse_to_overwrite(markdown_file, report_files(paths))
    onsets = nightly_history.onsets(reports)
    if markdown_file:
        write_text(markdown_file, markdown.render(nightly_history.blocks(onsets, len(reports))))
    if as_json:
        print_json([asdict(each) for each in onsets])
    elif not markdown_file:
        terminal.show(nightly_history.blocks(onsets, len(reports)))
