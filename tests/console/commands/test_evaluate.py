from pathlib import Path

from tests.support.evaluation import write_models

SHAPES = ("--preset", "shapes")


def test_evaluate_and_compare_accept_saved_scores_and_name_unreadable_videos(dynsc):
    write_models(Path())
    Path("saved.jsonl").write_text(dynsc("score", "faulty", "--json", *SHAPES).out)
    arguments = ("evaluate", "saved.jsonl", "[b]=steady", "--prompts", "prompts.csv", "--out", "o", *SHAPES)
    first = dynsc(*arguments)
    assert (first.code, first.err) == (0, "") and Path("o/report.html").is_file()
    for text in ("[b] against saved", "-1.00*", "Reward, odd", "Dynamic degree", "scored 6, measured 6"):
        assert text in first.out

    Path("steady/shape 0-0.mp4").write_text("not a video")
    second = dynsc(*arguments)
    assert second.code == 1 and "scored 0, measured 0; unscored 1" in second.out
    assert second.err.startswith("error: [b]: shape 0-0.mp4: ")
    assert "Pairs 5" in dynsc("compare", "saved.jsonl", "steady", "--cache", "o/cache", *SHAPES).out


def test_invalid_seconds_are_refused(dynsc):
    result = dynsc("evaluate", "demo", "--seconds", "5s", "--out", "o")
    assert result.code == 1 and "as in 5,15,60" in result.err
