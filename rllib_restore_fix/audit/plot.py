"""Plots the returns of an audit's uninterrupted and resumed runs."""

import io

from matplotlib.figure import Figure

from rllib_restore_fix.audit.report import AuditReport, Iteration


def draw_report(report: AuditReport, image_format: str) -> bytes:
    """Return the plot as an image in `image_format`: "png", "svg" or "pdf"."""
    figure, stream = Figure(figsize=(7, 4), layout="constrained"), io.BytesIO()
    axes = figure.add_subplot(title=report.verdict.capitalize(), xlabel="Iteration", ylabel="Mean episode return")
    uninterrupted = _get_return_curve(report.uninterrupted)
    resumed = _get_return_curve(report.before_save + report.after_restore)
    axes.plot(*uninterrupted, "o-", color="silver", linewidth=5, markersize=9, label="Uninterrupted")
    axes.plot(*resumed, ".-", color="tab:blue", label="Saved and restored")
    axes.axvline(len(report.before_save), color="black", linestyle=":", label="Restore")
    axes.locator_params("x", integer=True)
    axes.legend()
    figure.savefig(stream, format=image_format)
    return stream.getvalue()


def _get_return_curve(iterations: list[Iteration]) -> tuple[list[int], list[float]]:
    # The x values are list positions, because a stock restore may reset the iteration count.
    points = {
        x: iteration.mean_return for x, iteration in enumerate(iterations, 1) if iteration.mean_return is not None
    }
    return list(points), list(points.values())
