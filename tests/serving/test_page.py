"""The page at /, in a real browser."""

import pytest
from playwright.sync_api import expect

from tests.browser import browsing
from tests.serving.servers import served

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>"
DROP = """(label, bytes) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], "photo.jpg", {type: "image/jpeg"}));
  label.dispatchEvent(new DragEvent("drop", {dataTransfer, cancelable: true}));
}"""


def test_a_person_drops_a_picture_types_a_text_and_sees_the_answer_as_text(classifier, memes):
    with served(classifier, api_key="sesame") as server, browsing(str(server.base_url)) as page:
        page.get_by_label("API key").fill("sesame")
        page.get_by_role("button", name="Open").click()
        page.locator("textarea").fill("red cat <script>alert(2)</script>")
        page.get_by_role("button", name="Predict").click()
        expect(page.get_by_role("status")).to_contain_text("column-missing")
        page.locator("label.file").evaluate(DROP, list((memes / "img/97.jpg").read_bytes()))
        page.get_by_role("button", name="Predict").click()
        expect(page.get_by_role("status")).to_have_text(MARKUP)
        expect(page.locator("#scores tr")).to_have_count(2)
        expect(page.locator("img")).to_have_count(1)
        page.locator("input[type=file]").set_input_files(memes / "img/98.jpg")
        page.get_by_role("button", name="Predict").click()
        expect(page.get_by_role("status")).to_have_text("blue")


def test_a_catalogue_is_searched_from_the_page(dual, memes):
    with served(dual, catalogue=str(memes / "val.jsonl")) as server, browsing(str(server.base_url)) as page:
        page.locator("input[type=file]").set_input_files(memes / "img/100.jpg")
        page.get_by_role("button", name="Search").click()
        expect(page.locator("#scores tr").first).to_contain_text("img/100.jpg")
