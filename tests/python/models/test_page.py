"""The report's page, in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import regard
from tiny_models import FAMILIES, save_tiny

TEXT = "</script><img src=x onerror=alert(1)> <!-- {data} 潮 &amp; the tide, the tide"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    page, problems = browser.new_page(), []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda request: problems.append(request.url))
    yield page
    page.close()
    assert problems == []


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(FAMILIES["llama"][1], "max_position_embeddings", 8192)
        save_tiny(folder, "llama")
    return regard.Model.load(folder)


@pytest.fixture(scope="module")
def report(model):
    return regard.inspect(model, TEXT)


def test_text_stays_text_in_the_page_and_in_a_notebook(page, report):
    page.set_content(report.to_html())
    assert page.locator("#text").text_content() == TEXT
    assert page.locator("img").count() == 0
    page.set_content(report._repr_html_())
    expect(page.frame_locator("iframe").locator("#text")).to_have_text(TEXT)


def test_the_mouse_opens_a_head_and_lights_what_a_token_reads(page, report):
    page.set_content(report.to_html())
    page.get_by_role("option", name="Layer 1, head 2").click()
    expect(page.locator("#name")).to_have_text("Layer 1, head 2")
    expect(page.locator("#scores")).to_contain_text(f"Entropy{report.heads[6].entropy:.2f}")
    page.locator("#text span").first.hover()
    expect(page.locator("#reads")).to_have_text("“<” (0) reads “<” (0) 100%")
    page.locator("#text span").nth(2).hover()
    assert page.locator("#text span[style]").count() == 3


def test_the_keyboard_reaches_everything(page, report):
    page.set_content(report.to_html())
    page.select_option("#order", "entropy")
    second = sorted(report.heads, key=lambda head: -head.entropy)[1]
    page.focus("#theme")
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    for key in ["Enter", "Tab", "ArrowRight", "Tab", "ArrowRight", "ArrowRight"]:
        page.keyboard.press(key)
    expect(page.locator("#name")).to_have_text(f"Layer {second.layer}, head {second.head}")
    expect(page.locator("#reads")).to_contain_text("“/” (1) reads")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


def test_a_long_text_keeps_to_its_budgets_and_the_chosen_head(page, model, monkeypatch):
    monkeypatch.setattr("regard._report.page._DETAIL_BYTES", 200_000)
    monkeypatch.setattr("regard._report.page._MAP_BYTES", 40_000)
    html = regard.inspect(model, TEXT * 200, max_tokens=8192, detail=[(1, 3)]).to_html()
    assert len(html) < 450_000
    page.set_content(html)
    page.locator("#map").hover()
    expect(page.locator("#name")).to_have_text("Layer 1, head 3")
    expect(page.locator("#cell")).to_contain_text("tokens ")
    expect(page.locator("#reads")).to_contain_text(") reads “")
    page.locator(".tile").first.click()
    expect(page.locator("#reads")).to_contain_text("--detail 0.0")
