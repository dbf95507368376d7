from dynsc.results import COSTS, METRICS, Guards, Metrics, Score


def create_score(level=1.0, index=0, preset="p@1", metrics=None, **guards):
    """A score whose metrics and costs all equal `level`. Odd and even `index` have orthogonal appearances."""
    return Score(
        video="v",
        status="scored",
        preset=preset,
        reward=-level,
        terms={"paper": -level},
        costs=dict.fromkeys(COSTS, level),
        metrics=Metrics(**dict.fromkeys(METRICS, level) | (metrics or {})),
        guards=Guards(**{"subjects": 2, "size": 0.1, "motion": 0.1} | guards),
        appearance=[index % 2, 1 - index % 2],
        paths={},
    )


EMPTY = Score(video="v", status="no_subjects", preset="p@1", reward=-10, paths={})
FAILED = Score.from_error("v", "broken")
