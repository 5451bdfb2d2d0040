"""The report's page, in headless Chromium."""

import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import regard
import regard.transformers
from helpers import normal
from regard._report.heads import ROLES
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


def saved(page, figure, kind):
    with page.expect_download() as waiting:
        figure.get_by_role("button", name=f"Save {kind}").click()
    return waiting.value.path()


def texts_in(path):
    return [each.text for each in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")]


def test_a_heads_map_is_saved_with_its_axes_and_scale_and_text_stays_text(page, model):
    report = regard.inspect(model, "<a>&amp;\x01]]>")
    page.set_content(report.to_html())
    texts = texts_in(saved(page, page.locator("#save"), "SVG"))
    assert {
        "Token that reads",
        "Token that is read",
        "Weight, on a square-root scale",
        "100%",
    } < set(texts)
    assert "".join(texts[1 : 1 + len(report.tokens)]) == "<a>&amp;\ufffd]]>"
    image = Image.open(saved(page, page.locator("#save"), "PNG")).convert("RGB")
    assert image.width > 1000
    assert (255, 238, 120) in {colour for _, colour in image.getcolors(1 << 24)}


def test_a_map_of_the_heads_opens_them_and_a_badge_has_its_evidence(page, model, report):
    values = np.arange(8.0).reshape(2, 4) ** 2
    values[0, 0] = np.nan
    title = "</script><script>alert(1)</script>"
    page.set_content(regard.inspect(model, TEXT, maps={title: values}).to_html())
    cells = page.locator("#figures svg g rect")
    expect(cells.nth(0)).to_have_text("0, 0: none")
    expect(cells.nth(6)).to_have_text("1, 2: 36.0")
    cells.nth(6).click()
    expect(page.locator("#name")).to_have_text("Layer 1, head 2")
    score = getattr(report.heads[6], ROLES[report.heads[6].role])
    expect(page.locator("#evidence")).to_contain_text(f"score {score:.2f} on ")
    assert {title, "Layer", "Head"} < set(texts_in(saved(page, page.locator("#figures"), "SVG")))
    with pytest.raises(ValueError, match=r"has shape \(4, 2\), expected \(2, 4\)"):
        regard.inspect(model, TEXT, maps={"": values.T})


def shown_weights(figure):
    cells = figure.locator("svg g rect").all_text_contents()
    return np.array([float(text.rpartition(" ")[2][:-1]) / 100 for text in cells])


@pytest.mark.parametrize("native", [True, False])
def test_the_alignment_is_the_decoders_cross_attention(page, tmp_path, native):
    stock, model = save_tiny(tmp_path, "t5"), regard.Model.load(tmp_path)
    source, target, keywords = "the tide <b>", "came in </svg>", {}
    ids, labels = (torch.tensor([model.encode(text)]) for text in (source, target))
    if not native:
        keywords["tokenizer"] = transformers.PreTrainedTokenizerFast(
            tokenizer_object=model._tokens.plain
        )
        model = type(stock).from_pretrained(tmp_path, attn_implementation="regard")
    page.set_content(regard.inspect(model, source, target=target, **keywords).to_html())
    weights = torch.cat(stock(ids, labels=labels, output_attentions=True).cross_attentions).detach()
    figure = page.locator("#figures figure")
    np.testing.assert_allclose(shown_weights(figure), weights.mean((0, 1)).flatten(), atol=0.01)
    figure.locator("select").select_option("Layer 1, head 2")
    np.testing.assert_allclose(shown_weights(figure), weights[1, 2].flatten(), atol=0.01)
    assert "".join(texts_in(saved(page, figure, "SVG"))[1 : 1 + labels.numel()]) == "camein␣</svg>"


@torch.no_grad()
def test_whisper_aligns_its_text_with_the_frames(page, model):
    sizes = {
        f"{side}_{name}": 2
        for side in ("encoder", "decoder")
        for name in ("layers", "attention_heads")
    }
    config = transformers.WhisperConfig(**sizes, d_model=8, max_source_positions=10, init_std=0.5)
    whisper = transformers.AutoModel.from_config(config, attn_implementation="regard").eval()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=model._tokens.plain)
    inputs = {"input_features": normal(1, 80, 20)}
    page.set_content(regard.inspect(whisper, inputs, target="a b", tokenizer=tokenizer).to_html())
    ids = torch.tensor([[config.decoder_start_token_id, *model.encode("a b")[:-1]]])
    whisper.set_attn_implementation("eager")
    weights = whisper(**inputs, decoder_input_ids=ids, output_attentions=True).cross_attentions
    expected = torch.cat(weights).mean((0, 1)).flatten()
    np.testing.assert_allclose(shown_weights(page.locator("#figures")), expected, atol=0.01)


@torch.no_grad()
def test_a_vision_models_attention_lies_over_its_image(page):
    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    config = transformers.ViTConfig(
        **sizes, image_size=(16, 24), patch_size=8, initializer_range=0.5
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="regard").eval()
    inputs = {"pixel_values": normal(1, 3, 16, 24)}
    page.set_content(regard.inspect(model, inputs).to_html())
    page.get_by_role("option", name="Layer 1, head 1").click()
    figure = page.locator("#head figure:has(svg)")
    expected = model(**inputs, output_attentions=True).attentions[1][0, 1, 0, 1:]
    np.testing.assert_allclose(shown_weights(figure), expected, atol=0.01)
    assert "What the first token reads in head 1.1" in texts_in(saved(page, figure, "SVG"))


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
