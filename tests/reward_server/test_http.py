import base64
import io
import re
import select
import socket
import subprocess
import sys

import av
import httpx
import numpy as np
import pytest
from fastapi import FastAPI, Response
from PIL import Image

from dynsc import DynscError, RewardClient, Score, Scorer
from dynsc.client.upload import VIDEO_LIMITS
from dynsc.video.encode import write_video
from dynsc_reward_server import app
from dynsc_reward_server.admission import BUFFER_BYTES
from dynsc_reward_server.http_server import bind_socket, serve_in_background
from dynsc_reward_server.settings import ServerSettings
from tests.support.drawing import create_steady_shapes, create_vanishing_shapes, render_video

VIDEO = render_video(create_vanishing_shapes)


def encode_npy(array):
    body = io.BytesIO()
    np.save(body, array)
    return body.getvalue()


def test_files_and_arrays_score_as_they_do_in_process(server, shapes, tmp_path):
    write_video(tmp_path / "a.mp4", VIDEO.frames, VIDEO.fps, lossless=True)
    videos = [tmp_path / "a.mp4", VIDEO, render_video(create_steady_shapes).frames]
    with RewardClient(server) as client:
        scores = client.score(videos, fps=16)
    assert scores == [shapes.score(video, 16) for video in videos]
    assert scores[0].metrics == scores[1].metrics != scores[2].metrics


def test_reply_has_the_documented_fields(server):
    reply = httpx.post(
        f"{server}/v1/score", params={"fps": 16, "prompt": "<b>"}, content=encode_npy(VIDEO.frames)
    ).json()
    assert (reply["status"], reply["error"], reply["preset"][:7]) == ("scored", None, "shapes@")
    assert list(reply["metrics"]) == ["sr", "er", "mad", "ed", "mrd", "wfd"]
    assert reply["tracks"][1] == {"id": 2, "label": "shape", "start": 0.0, "end": 47 / 16}
    abrupt = {"form": "abrupt", "probability": 1} | dict.fromkeys(("start", "end", "box", "other_track"))
    assert reply["events"] == [{"track": 2, "kind": "disappearance", "seconds": 47 / 16} | abrupt]
    assert reply["reward"] == pytest.approx(sum(reply["terms"].values()))


BAD_REQUESTS = {
    "empty": (b"", {}, 422, "empty"),
    "text": (b"hello", {}, 422, "not an mp4"),
    "no rate": (encode_npy(VIDEO.frames), {}, 422, "give fps"),
    "bad rate": (encode_npy(VIDEO.frames), {"fps": "fast"}, 422, "fps"),
    "tiny rate": (encode_npy(VIDEO.frames), {"fps": 1e-320}, 422, "fps"),
    "cut short": (encode_npy(VIDEO.frames)[:5000], {"fps": 16}, 422, "truncated"),
    "pickle": (encode_npy(np.array([{}], object)), {"fps": 16}, 422, "plain .npy"),
    "term": (encode_npy(VIDEO.frames), {"fps": 16, "terms": "beauty"}, 422, "no term 'beauty'"),
    "weight": (encode_npy(VIDEO.frames), {"fps": 16, "terms": "dynsc=nan"}, 422, "weight of 'dynsc'"),
    "code": (encode_npy(VIDEO.frames), {"fps": 16, "terms": "os.path:exists"}, 422, "no term 'os.path'"),
    "zero rate": (encode_npy(VIDEO.frames), {"fps": 0}, 422, "fps must be a positive number"),
    "nan rate": (encode_npy(VIDEO.frames), {"fps": "nan"}, 422, "fps must be a positive number"),
    "tall": (encode_npy(np.zeros((1, 500_000, 16, 3), np.uint8)), {"fps": 16}, 422, "aspect ratio"),
    "wide": (encode_npy(np.zeros((1, 16, 513, 3), np.uint8)), {"fps": 16}, 422, "aspect ratio"),
    "two axes": (encode_npy(np.zeros((500_000, 16), np.uint8)), {"fps": 16}, 422, "shape"),
    "scalar": (encode_npy(np.uint8(1)), {"fps": 16}, 422, "array"),
    "no frames": (encode_npy(np.zeros((0, 16, 16, 3), np.uint8)), {"fps": 16}, 422, "shape"),
    "no rows": (encode_npy(np.zeros((2, 0, 16, 3), np.uint8)), {"fps": 16}, 422, "shape"),
    "one pixel": (encode_npy(np.zeros((2, 1, 1, 3), np.uint8)), {"fps": 16}, 422, "too small"),
    "rgba": (encode_npy(np.zeros((2, 16, 16, 4), np.uint8)), {"fps": 16}, 422, "shape"),
    "batch": (encode_npy(np.zeros((2, 2, 16, 16, 3), np.uint8)), {"fps": 16}, 422, "shape"),
    "int64": (encode_npy(np.zeros((2, 16, 16, 3), np.int64)), {"fps": 16}, 422, "int64"),
    "strings": (encode_npy(np.zeros((2, 16, 16, 3), "U1")), {"fps": 16}, 422, "uint8"),
    "records": (encode_npy(np.zeros((2, 16, 16, 3), "u1,f4")), {"fps": 16}, 422, "uint8"),
    "nan pixels": (encode_npy(np.full((2, 16, 16, 3), np.nan)), {"fps": 16}, 422, "NaN"),
    "float range": (encode_npy(np.full((2, 16, 16, 3), 255.0)), {"fps": 16}, 422, "[0, 1]"),
    "long": (encode_npy(np.zeros((4001, 16, 16, 3), np.uint8)), {"fps": 16}, 413, "4,000 frames"),
}


@pytest.mark.parametrize("name", BAD_REQUESTS)
def test_bad_input_names_its_cause_and_has_no_reward(server, name):
    body, query, status, cause = BAD_REQUESTS[name]
    response = httpx.post(f"{server}/v1/score", params=query, content=body)
    assert (response.status_code, response.json()["status"], response.json()["reward"]) == (
        status,
        "failed",
        None,
    )
    assert cause in response.json()["error"]


@pytest.mark.parametrize("shape", [(1, 16, 16), (2, 16, 512), (2, 512, 16), (3, 17, 19)], ids=str)
@pytest.mark.parametrize("fps", [1e-6, 16, 1e300])
def test_extreme_arrays_within_the_limits_are_scored(server, shapes, shape, fps):
    frames = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    query = {"fps": fps, "terms": ",".join(shapes.terms.names), "embeddings": True, "paths": True}
    response = httpx.post(f"{server}/v1/score", params=query, content=encode_npy(frames))
    assert response.status_code == 200, response.text
    assert np.isfinite(response.json()["reward"])


@pytest.mark.parametrize("declared", [True, False])
def test_body_past_the_limit_is_refused(shapes, declared):
    body = bytes(2000)
    with serve_in_background(app.create_app(shapes, settings=ServerSettings(body_bytes=1000))) as url:
        for path in ("/v1/score", "/compute", "/score"):
            response = httpx.post(url + path, content=body if declared else iter([body]))
            assert response.status_code == 413 and "1,000 bytes" in response.text


def test_limits_admit_a_minute_of_720p_and_30_s_of_raw_frames():
    VIDEO_LIMITS.validate_size(60 * 60, 720, 1280)
    assert ServerSettings().body_bytes > 481 * 480 * 832 * 3 + 128


def test_file_that_hides_its_length_is_refused_before_any_frame_is_scored(tmp_path):
    scored = []
    scorer = Scorer("shapes", functions={"look": lambda frames, prompt: scored.append(1)})
    with av.open(tmp_path / "long.mkv", "w") as container:
        stream = container.add_stream("rawvideo", 16, width=16, height=16, pix_fmt="yuv420p")
        for _ in range(4001):
            container.mux(stream.encode(av.VideoFrame(16, 16, "yuv420p")))
    with serve_in_background(app.create_app(scorer)) as url:
        response = httpx.post(f"{url}/v1/score?terms=look", content=(tmp_path / "long.mkv").read_bytes())
    assert (response.status_code, scored) == (413, []) and "4,000 frames" in response.text


def test_small_file_of_huge_frames_is_refused(server):
    Image.new("P", (5000, 5000)).save(body := io.BytesIO(), "GIF")
    response = httpx.post(f"{server}/v1/score", content=body.getvalue())
    assert response.status_code == 413 and "8,294,400 pixels" in response.text


def test_noncontiguous_array_is_uploaded_intact(server, shapes):
    frames = render_video(create_steady_shapes, 1.25, size=(192, 128)).frames.transpose(0, 2, 1, 3)[::-1]
    assert frames.nbytes > BUFFER_BYTES
    with RewardClient(server) as client:
        assert client.score([frames], 16) == [shapes.score(frames, 16)]


def test_no_request_opens_a_path_or_a_url(server, tmp_path):
    private = tmp_path / "private.mp4"
    write_video(private, VIDEO.frames[:4], VIDEO.fps, lossless=True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.mp4"
        body_templates = (
            "{}",
            "ffconcat version 1.0\nfile '{}'\n",
            "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n",
            '<MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011">'
            '<Period><AdaptationSet mimeType="video/mp4"><Representation><BaseURL>{}</BaseURL>'
            "</Representation></AdaptationSet></Period></MPD>",
        )
        with httpx.Client(base_url=server) as http:
            for target in (str(private), f"file://{private}", url):
                turns = [{"text": "", "video_path": target}]
                for body in (each.format(target).encode() for each in body_templates):
                    response = http.post("/v1/score", params={"name": target}, content=body)
                    assert response.status_code == 422 and "not an mp4" in response.text
                    turns.append({"text": "", "video_b64": base64.b64encode(body).decode()})
                items = [{"history": [turn], "required_rewards": ["motion"]} for turn in turns]
                assert http.post("/score", json={"requests": items}).json()["results"] == [{}] * len(turns)
                assert (
                    "can't be read"
                    in http.post("/compute?fps=16", json={"prompt": [""], "video": [[target]]}).json()[
                        "error"
                    ]
                )
        assert select.select([listener], [], [], 0)[0] == []


def test_docs_page_loads_no_external_asset(server):
    page = httpx.get(f"{server}/docs").text
    assets = re.findall(r'(?:src|href)="([^"]+)"', page)
    assert len(assets) >= 2 and "//" not in "".join(assets)
    assert {httpx.get(server + asset).status_code for asset in assets} == {200}
    paths = httpx.get(f"{server}/openapi.json").json()["paths"]
    assert all("requestBody" in paths[path]["post"] for path in ("/v1/score", "/compute", "/score"))


def test_root_redirects_to_the_docs_page(server):
    response = httpx.get(server, follow_redirects=True)
    assert (response.status_code, response.url.path) == (200, "/docs")


def test_error_examples_have_the_status_failed(server):
    responses = httpx.get(f"{server}/openapi.json").json()["paths"]["/v1/score"]["post"]["responses"]
    assert responses.keys() == {"200", "408", "413", "422", "429", "500", "503"}
    for status in responses.keys() - {"200"}:
        example = Score.model_validate(responses[status]["content"]["application/json"]["example"])
        assert (example.status, example.reward) == ("failed", None) and example.error


def test_one_bad_video_fails_no_other(server, tmp_path):
    (tmp_path / "junk.mp4").write_bytes(b"junk")
    with RewardClient(server) as client:
        scores = client.score(
            [tmp_path / "gone.mp4", VIDEO, tmp_path / "junk.mp4", render_video(lambda t: [])]
        )
    assert [score.status for score in scores] == ["failed", "scored", "failed", "no_subjects"]


def test_token_is_required_when_set(shapes, monkeypatch):
    with serve_in_background(app.create_app(shapes, "sesame")) as url:
        assert httpx.get(f"{url}/health").json() == {"status": "ok"}
        for token in (None, "wrong"):
            with RewardClient(url, token) as client, pytest.raises(DynscError, match="refused the token"):
                client.score([VIDEO])
        monkeypatch.setenv("DYNSC_TOKEN", "sesame")
        with RewardClient(url) as client:
            assert client.score([VIDEO])[0].status == "scored"


def test_only_loopback_is_served_without_a_token():
    with pytest.raises(DynscError, match="DYNSC_TOKEN"):
        bind_socket("0.0.0.0", 0, token=None)


def test_retries_are_bounded_and_an_http_error_is_never_a_reward():
    busy, calls = FastAPI(), []

    @busy.post("/v1/score")
    def reject_request():
        calls.append(1)
        return Response(status_code=503)

    with serve_in_background(busy) as url, RewardClient(url, attempts=2) as client:
        [score] = client.score([VIDEO.frames[:1]], fps=16)
    assert (score.status, score.reward, len(calls)) == ("failed", None, 2)
    with RewardClient(url, attempts=1) as client, pytest.raises(DynscError, match="no reward server"):
        client.preset()


def test_client_imports_no_torch():
    code = "import sys, dynsc; dynsc.RewardClient; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
