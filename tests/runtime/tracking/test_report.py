"""report.html in a real browser."""

import shlex
import shutil

import pytest

from cdpm.runtime.synthetic import draw_person
from cdpm.runtime.tracking.records import CameraRecord, Doubt, TrackingResults, TrackRecord
from cdpm.runtime.tracking.report import write_report

MARKUP = "<img src=x onerror=alert(1)>&amp;" + "W" * 60
PERSON_COUNT = 1000


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory, start_time = tmp_path_factory.mktemp("report") / "it's <b>", 1.7e9
    cameras = [CameraRecord(name, start_time, start_time + 4e4, 1, 10) for name in ("door", MARKUP)]
    tracks = []
    for index in range(PERSON_COUNT + 2):
        times = start_time + 30 * index, start_time + 30 * index + 100
        camera, person_id = cameras[index % 2].name, index % PERSON_COUNT + 1
        tracks.append(TrackRecord(index + 1, camera, person_id, 1, 9, *times, 1, [1]))
    for track in tracks[:4]:  # The report must also survive deleted crops.
        (directory / track.crop_directory).mkdir(parents=True)
        draw_person(track.person_id, 0).image.save(directory / track.crop_paths[0])
    doubts = [Doubt(PERSON_COUNT + 1, 1, 0.1), Doubt(4, 3, -0.2), Doubt(2, None, 0.3)]
    write_report(directory, TrackingResults(cameras, tracks, {2: MARKUP}, doubts, [MARKUP]))
    return directory


@pytest.fixture(scope="module")
def page(output_directory):
    sync_api = pytest.importorskip("playwright.sync_api")
    if (executable := shutil.which("chromium") or shutil.which("google-chrome")) is None:
        pytest.skip("needs Chromium")
    with sync_api.sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=executable).new_page(offline=True)
        page.goto((output_directory / "report.html").as_uri(), timeout=120_000)
        yield page


def test_every_person_has_a_card_with_an_embedded_image(page):
    assert page.inner_text("h1") == "1,000 people"
    assert page.locator(".person").count() == PERSON_COUNT
    assert page.evaluate("[...document.images].every(image => image.naturalWidth == 64)")


def test_labels_camera_names_and_warnings_stay_text(page):
    for selector in ("#person-2 h3 bdi", ".timeline:nth-of-type(2) h3 bdi", ".warning"):
        assert page.text_content(selector) == MARKUP


def test_doubts_show_commands_that_can_be_pasted(page, output_directory):
    prefix = ["cdpm", "track", "--out", str(output_directory)]
    assert list(map(shlex.split, page.locator(".doubt code").all_text_contents())) == [
        [*prefix, "--split", "1001"],
        [*prefix, "--merge", "3", "4"],
        [*prefix, "--split", "2"],
    ]


@pytest.mark.parametrize("width", [320, 1280])
def test_the_page_fits_its_viewport(page, width):
    page.set_viewport_size({"width": width, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_timeline_bar_leads_to_its_card(page):
    page.locator('.bars a[href="#person-900"]').click()
    assert 0 <= page.locator("#person-900").bounding_box()["y"] < page.viewport_size["height"]
