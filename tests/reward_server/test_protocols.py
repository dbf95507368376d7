import base64
import io
import struct
import zlib

import httpx
import pytest
from PIL import Image

from dynsc.video.encode import write_video
from dynsc_reward_server.app import create_app
from dynsc_reward_server.http_server import serve_in_background
from dynsc_reward_server.protocols import batches
from dynsc_reward_server.settings import ServerSettings
from tests.support.drawing import create_steady_shapes, create_vanishing_shapes, render_video

VIDEOS = [
    render_video(scene, seconds=4, fps=8, size=(64, 48))
    for scene in (create_steady_shapes, create_vanishing_shapes)
]
TERMS = "dynsc,motion=2"


def encode_base64(data):
    return base64.b64encode(data).decode()


def encode_png(pixels, declared_size=None):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    data = bytearray(file.getvalue())
    if declared_size:
        data[16:24] = struct.pack(">II", declared_size, declared_size)
        data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return encode_base64(data)


FRAMES = [[encode_png(frame) for frame in video.frames] for video in VIDEOS]


@pytest.fixture(scope="module")
def http(shapes):
    with (
        serve_in_background(create_app(shapes, "sesame", ServerSettings(terms=TERMS, fps=8))) as url,
        httpx.Client(base_url=url.replace("//", "//dynsc:sesame@"), timeout=60) as client,
    ):
        yield client


@pytest.fixture(params=["thread", "process"])
def parser_mode(request, monkeypatch):
    if request.param == "process":
        monkeypatch.setattr(batches, "THREAD_BYTES", 0)
        monkeypatch.setattr(
            batches.BatchRequest, "model_validate_json", lambda _: pytest.fail("parsed in the server process")
        )


@pytest.fixture(scope="module")
def expected(shapes):
    return [shapes.score(video, terms=TERMS) for video in VIDEOS]


def test_all_but_the_probes_and_the_docs_need_the_token(http):
    for method, path in (("POST", "/compute"), ("POST", "/score"), ("GET", "/rewards"), ("GET", "/metrics")):
        for header in (
            "Basic " + encode_base64(b"dynsc:wrong"),
            "Basic x",
            "Basic Og==",
            "Other sesame",
            "Bearer",
        ):
            assert (
                http.request(method, path, auth=httpx.Auth(), headers={"Authorization": header}).status_code
                == 401
            )
    assert http.get("/rewards", auth=("sesame", "")).json()["rewards"] == list(
        http.get("/health").json()["rewards"]
    )


def test_flow_factory_gets_the_servers_terms_at_the_servers_rate(http, expected, parser_mode):
    wrapped = [f"{frame[:76]}\r\n{frame[76:]}\n" for frame in FRAMES[1]]
    body = {"prompt": ["a", "b"], "image": None, "video": [FRAMES[0], wrapped], "condition_images": None}
    assert http.post("/compute", json=body).json() == {"rewards": [score.reward for score in expected]}


BAD_VIDEOS = {
    "no frames": [],
    "frame 1 can't be read": [FRAMES[0][0], "é"],
    "differ in size": [FRAMES[0][0], encode_png(VIDEOS[0].frames[0][:32])],
    "4,000 frames": FRAMES[0][:1] * 4001,
    "pixels in a frame": [encode_png(VIDEOS[0].frames[0], declared_size=9000)],
    "pixels in all": [encode_png(VIDEOS[0].frames[0], declared_size=2800)] * 500,
    "decompression bomb": [encode_png(VIDEOS[0].frames[0], declared_size=60000)],
}


@pytest.mark.parametrize("cause", BAD_VIDEOS)
def test_flow_factory_gets_an_error_and_no_number_for_a_bad_video(http, cause):
    reply = http.post(
        "/compute", json={"prompt": ["", ""], "video": [FRAMES[0][:2], BAD_VIDEOS[cause]]}
    ).json()
    assert list(reply) == ["error"] and reply["error"].startswith("video 1: ") and cause in reply["error"]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"prompt": ["a"], "image": FRAMES[0][:1], "video": None}, 200, "required_fields"),
        ({"prompt": ["a"], "video": [[], []]}, 200, "2 videos but 1 prompts"),
        ({"prompt": "a"}, 422, "prompt"),
        ([], 422, "body"),
        ({"prompt": [""] * 16_385, "video": [[]] * 16_385}, 413, "16,384 videos"),
        ({"prompt": [], "video": [[]] * 1_000_000}, 413, "JSON values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_body_names_its_cause(http, body, status, cause, parser_mode):
    response = http.post("/compute", json=body)
    assert response.status_code == status and cause in response.json()["error"]


def test_unirl_gets_a_result_or_an_error_for_each_item(http, expected, tmp_path, parser_mode):
    write_video(tmp_path / "a.mp4", VIDEOS[1].frames, 8, lossless=True)
    content = (tmp_path / "a.mp4").read_bytes()
    turns = [
        {"video_b64": encode_base64(content[:2000])},
        {"video_b64": encode_base64(content)},
        {"video_b64": "x"},
        {"image_b64": "x"},
    ]
    items = [{"history": [{"text": "a"} | turn], "required_rewards": ["motion", "dynsc"]} for turn in turns]
    reply = http.post("/score", json={"requests": items}).json()
    values = {name: {"score": value} for name, value in expected[1].rewards.items()}
    assert reply["results"] == [{}, values, {}, {}] and reply["errors"].pop(1) == {}
    for errors, cause in zip(reply["errors"], ("truncated", "not base64", "input_kind"), strict=True):
        assert cause in errors["dynsc"] == errors["motion"]
    unknown = http.post("/score", json={"requests": [items[1] | {"required_rewards": ["hpsv2"]}]})
    assert unknown.status_code == 422 and "no term 'hpsv2'" in unknown.json()["detail"]


def test_compute_requires_a_frame_rate(server, http, expected):
    body = {"prompt": ["a"], "video": FRAMES[1:]}
    reply = httpx.post(f"{server}/compute", json=body).json()
    assert list(reply) == ["error"] and "--fps" in reply["error"]
    reply = httpx.post(f"{server}/compute", params={"fps": 8, "terms": TERMS}, json=body, timeout=60).json()
    assert reply == {"rewards": [expected[1].reward]}
    assert "fps must be a positive number" in http.post("/compute?fps=0", json=body).json()["error"]


def test_unirl_shard_of_thousands_is_answered_in_order(http, shapes, tmp_path):
    write_video(tmp_path / "a.mp4", VIDEOS[0].frames[:4], 8, lossless=True)
    turn = {"text": "a dog, " * 100, "video_b64": encode_base64((tmp_path / "a.mp4").read_bytes())}
    turns = [turn if index % 1000 == 999 else {"text": turn["text"]} for index in range(2048)]
    items = [{"history": [each], "required_rewards": ["motion"], "metadata": None} for each in turns]
    results = http.post("/score", json={"requests": items}).json()["results"]
    result = {"motion": {"score": shapes.score(tmp_path / "a.mp4", terms="motion").reward}}
    assert results == [result if each is turn else {} for each in turns]
