"""A drill's score in the words that the terminal and Prefect's UI share."""

from jepaflow.tasks.experiments.drill.score import Score

COLUMNS = ("fault", "named first", "delay, steps", "cured", "taken for")


def score_rows(score: Score) -> list[tuple[str, ...]]:
    return [
        (
            fault,
            f"{tally.right}/{tally.runs}",
            "" if tally.delay is None else f"{tally.delay:g}",
            f"{tally.cured}/{tally.fixes}" if tally.fixes else "",
            ", ".join(verdict for verdict in score.confusion.get(fault, ()) if verdict != fault),
        )
        for fault, tally in [*score.by_fault.items(), ("all", score.faulty)]
    ]


def false_alarms(score: Score) -> str:
    return f"Healthy runs with a warning: {score.false_alarms}/{score.healthy_runs}"
