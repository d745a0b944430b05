"""The report, as Chromium shows it."""

import asyncio
import base64
import functools
import json
import re

import pytest
import pytest_asyncio
from msgspec.structs import replace
from playwright.async_api import async_playwright, expect

from tests.evals import scene
from tests.observe.runs import BROWSER_FLAGS, PRICE, add, counting, desk, of_status, pay, planned, rich
from tests.servers import require
from treadle import (
    Agent,
    ConfigError,
    File,
    Hook,
    Image,
    Journal,
    Limits,
    Reply,
    Run,
    Stop,
    Tool,
    ToolCall,
    ToolError,
    Usage,
    User,
    tool,
)
from treadle.guards import Block, Guardrail
from treadle.observe.report import markup, render
from treadle.runtime.keys import remember
from treadle.testing import Script, call

pytestmark = pytest.mark.asyncio(loop_scope="module")
in_module_loop = functools.partial(pytest_asyncio.fixture, loop_scope="module")

MARKUP = "</script></pre></title>\"'><img src=/x onerror=alert(1)><script>alert(2)</script>{{ 7*7 }}&lt;"
ESCAPES = "\x1b[2J\x1b]0;title\x07\x9b\x00\u202e"
PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


@in_module_loop(scope="module")
async def browser():
    chromium = require("chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=BROWSER_FLAGS)
        expect.set_options(timeout=60_000)
        yield browser
        await browser.close()


@in_module_loop
async def show(browser, tmp_path):
    """Opens a report from a file. No page may ask for anything, log an error, or open a dialog."""
    noise, pages = [], []

    async def show(run, width=1200, **options):
        path = tmp_path / f"{len(pages)}.html"
        path.write_text(run if isinstance(run, str) else render(run), encoding="utf-8")
        pages.append(page := await browser.new_page(viewport={"width": width, "height": 800}, **options))
        page.on("request", lambda request: request.url == path.as_uri() or noise.append(request.url))
        for kind in ("console", "pageerror", "dialog"):
            page.on(kind, lambda what: noise.append(what))
        await page.goto(path.as_uri())
        return page

    yield show
    for page in pages:
        await page.close()
    assert not noise


async def texts(page, selector):
    return [" ".join(text.split()) for text in await page.locator(selector).all_text_contents()]


async def fits(page):
    return await page.evaluate("document.documentElement.scrollWidth <= innerWidth")


async def broken_links(page):
    return await page.evaluate(
        "[...document.querySelectorAll('a')].map(a => a.getAttribute('href'))"
        ".filter(href => !document.getElementById(href.slice(1)))"
    )


@pytest.mark.parametrize(
    ("status", "why", "row"),
    [
        ("done", "Nothing checked the answer", "Three."),
        ("limit", "the step limit was reached", "Closing turn So far."),
        ("paused", "approve or deny 1 call", "waiting"),
        ("failed", "An error ended it", "The key was refused."),
        ("cancelled", "cancelled before it had an answer", "interrupted"),
        ("running", "has not ended", "hang"),
    ],
)
async def test_every_status_says_why_and_fits_a_phone(show, status, why, row):
    run = await of_status(status)
    page = await show(run, width=360)
    (verdict,) = await texts(page, ".verdict")
    assert verdict.lower().startswith(status) and why in verdict
    assert any(row in each for each in await texts(page, "#steps summary"))
    assert await fits(page) and not await broken_links(page)
    assert why in run._repr_html_() and run.id in run._repr_html_()


async def test_the_timeline_shows_parallel_calls_and_sub_agents(show):
    page = await show(await rich(pace=0.03))
    assert await texts(page, ".track .name") == ["coder", "historian", "reviewer"]
    one, other = [await bar.bounding_box() for bar in await page.locator(".lane .agent").all()]
    assert one["y"] != other["y"] and other["x"] < one["x"] + one["width"]
    await page.locator(".lane a[title*='legacy/tax.py']").dispatch_event("click")
    await expect(page.get_by_text("legacy/tax.py does not exist.")).to_be_in_viewport()
    assert not await broken_links(page)


async def test_spend_and_guards_are_those_of_the_run(show):
    run = await rich()
    page = await show(run)
    cost = f"${run.usage.usd:.4f}"
    assert (await texts(page, ".meter b"))[:3] == [cost, f"{run.usage.tokens:,}", "13"]
    assert await texts(page, ".chart .head") == [f"Cost {cost} of $0.40", "Context size peak 19.6k of 32k"]
    assert await page.locator(".chart path.limit").count() == 2
    rows = await texts(page, "#steps > .entries > .step > summary")
    assert sum(float(re.search(r"\$([\d.]+)", row)[1]) for row in rows) == pytest.approx(
        run.usage.usd, abs=1e-3
    )
    assert await texts(page, "#guards li span:not(.aside)") == [
        "Compaction Shortened 1 result to head and tail.",
        "Verify Not accepted: pytest -q: 1 failed, 47 passed",
        "Attempt Failed (rate_limit): 429: too many requests.",
        "Approval edit_file waits for a person.",
        "Approval edit_file was approved by the owner.",
        "Verify The answer passed.",
    ]


async def test_a_stuck_run_without_a_price_charts_tokens(show):
    page = await show(await Agent(Script([call("add", a=1, b=1)] * 4 + ["Stuck."]), tools=[add]).run("Go."))
    assert await texts(page, ".chart h2") == ["Tokens", "Context size"]
    assert "no known price" in (await texts(page, ".meter"))[0]
    assert await texts(page, "#guards li b") == ["Stuck", "Stuck"]


async def test_a_plan_shows_its_items_and_their_workers(show):
    page = await show(await planned())
    assert (await texts(page, "#plan summary"))[2] == "3 Compare them. after 1, 2 done"
    assert await texts(page, ".track .name") == ["agent", "write_plan", "plan_item", "plan_item"]
    assert "Compare them." in await texts(page, ".lane .agent")


async def test_hand_offs_show_with_each_agents_spend(show):
    run = await desk().run("What do I owe?")
    page = await show(run, width=360)
    assert await texts(page, ".track .name") == ["triage", "billing"]
    assert await texts(page, "#guards li span:not(.aside)") == [
        "Hand-off triage passed the conversation to billing.",
        "Hand-off billing passed the conversation to triage.",
    ]
    rows = await texts(page, "#agents tbody tr")
    for row, (name, usage) in zip(rows, run.usage_by_agent.items(), strict=True):
        assert row.startswith(f"{name}{usage.steps}") and f"${usage.usd:.4f}"[:6] in row
    assert await fits(page)


async def test_steering_and_blocks_are_told_from_other_messages(show):
    def rude(text, context):
        return Block("Let us stay polite.") if "fool" in text else None

    said = asyncio.Event()

    async def wait() -> None:
        await said.wait()

    agent = Agent(
        Script([call("wait"), "You fool."]), tools=[wait], hooks=[Guardrail(input=rude, output=rude)]
    )
    handle = await agent.start("Go.")
    handle.say("Be brief.")
    said.set()
    page = await show(await agent.resume(await handle.wait(), say="No, you fool."))
    assert await texts(page, "#guards li span:not(.aside)") == [
        "Steering Be brief.",
        "Guardrail Blocked the model's reply.",
        "Guardrail Blocked the user's message.",
    ]
    assert "Reply withheld" in await texts(page, ".step .what")
    assert await texts(page, ".prose") == ["Let us stay polite."]


async def test_an_edit_and_a_callers_result_say_who_did_what(show):
    locate = Tool("locate", "Where the user is.", {"type": "object", "properties": {}})
    agent = Agent(Script([[call("pay", amount=900), call("locate")], "Done."]), tools=[pay, locate])
    paused = await agent.run("Pay.", id="r 1")
    page = await show(render(paused, flags=["--journal", "my runs.db"]))
    resume = "treadle resume 'r 1' --journal 'my runs.db' --agent MODULE:NAME"
    assert await texts(page, ".commands pre") == [
        f"{resume} --approve call_1",
        f"{resume} --result call_2=TEXT",
        f"{resume} --deny call_1 --deny call_2",
        'await agent.resume("r 1", approve=["call_1"])',
    ]
    page = await show(
        await agent.resume(paused, edit={"call_1": {"amount": 50}}, results={"call_2": "Porto"})
    )
    assert await texts(page, ".versions h3, .versions pre") == [
        "The model asked for",
        "900",
        "A person changed it to",
        "50",
    ]
    assert "The caller's resultPorto" in [each.replace("t P", "tP") for each in await texts(page, ".block")]
    assert "hook" not in await page.text_content("#steps")


async def test_a_call_that_may_have_run_says_so(show):
    hang = tool(lambda: None, name="hang", on_unknown="ask")
    page = await show(await Agent(Script([]), tools=[hang]).resume(await of_status("running")))
    await expect(page.locator(".answer")).to_contain_text("It may already have run.")


async def test_the_costliest_step_is_named_and_tips_give_each_steps_own_cost(show):
    turns = [
        Reply("", [call("add", a=size, b=1)], Usage(input_tokens=size * 10_000, output_tokens=200))
        for size in (1, 6, 2)
    ]
    last = Reply("Done.", usage=Usage(input_tokens=10_000, output_tokens=200))
    page = await show(await Agent(Script([*turns, last], price=PRICE), tools=[add]).run("Go."))
    assert "Step 2 took $0.1830, 59% of the run" in (await texts(page, ".findings"))[0]
    tips = await texts(page, ".chart:first-child svg title")
    assert tips == ["Step 1: $0.0330", "Step 2: $0.1830", "Step 3: $0.0630", "Step 4: $0.0330"]
    await page.click(".findings a")
    await expect(page.locator(".step[open] .tags")).to_have_text("costliest")


async def test_a_run_that_stops_short_of_its_ceiling_says_why(show):
    run = await Agent(counting(price=PRICE), tools=[add], limits=Limits(usd=0.015)).run("Count.")
    page = await show(run)
    assert run.reason == "usd" and run.usage.usd < 0.01
    assert re.search(r"could have cost \$0\.0\d+\. .* worst case", (await texts(page, ".findings .bad"))[0])
    await expect(page.locator(".meter.bad .unspent")).to_be_visible()
    assert " --usd 0.0" in (await texts(page, ".commands pre"))[0]


async def test_a_run_with_a_tiny_limit_or_time_can_be_reported():
    run = await Agent(counting(price=PRICE), tools=[add], limits=Limits(usd=5e-324)).run("Count.")
    done = await Agent(Script(["Hi."])).run("Go.")
    brief = Run(run.id, [replace(event, elapsed=5e-324) for event in done.events])
    assert "worst case" in render(run) and "Timeline" in render(brief)


async def test_what_went_wrong_in_a_sub_agent_shows_on_it(show):
    def fetch() -> str:
        raise ToolError("Not found.")

    scout = Agent(Script([call("fetch"), "Nothing."]), tools=[fetch], name="scout")
    counter = Agent(counting(price=PRICE), tools=[add], name="counter", limits=Limits(steps=1))
    model = Script([[call("scout", task="Look."), call("counter", task="Count.")], "Done."], price=PRICE)
    page = await show(await Agent(model, tools=[scout, counter]).run("Go."), width=360)
    row = await texts(page, "#steps > .entries > .step > summary .tag:not(.plain)")
    assert row == ["1 failure inside", "limit: steps", "no price"]
    cards = await texts(page, "#steps > .entries > .step > .body > .call > .call-head .tag")
    assert cards == ["sub-agent", "ok", "1 failure inside", "no price", "sub-agent", "limit: steps"]
    assert "No price is known for the model of scout." in (await texts(page, ".findings"))[0]
    assert await fits(page)


async def test_a_plan_item_that_gave_up_is_not_ok(show):
    planner = Script([json.dumps({"items": [{"id": "1", "task": task}]}) for task in ("Phone.", "Write.")])
    model = Script(["FAILED: no line.", "Sent.", "I wrote."])
    page = await show(await Agent(model, planner=planner).run("Reach them."))
    assert await texts(
        page, ".call:has(> .call-head code:text('plan_item')) > .call-head .tag:not(.agent)"
    ) == ["failed", "ok"]


async def test_the_answer_is_markdown_that_loads_and_runs_nothing(show):
    answer = (
        "# Total\n| a |\n|--:|\n| **1** |\n\n```python\nimport os\n```\n"
        "![chart](https://example.com/x.png) [docs](https://example.com/) [run](javascript:alert(1)) "
        f"<b>raw</b>\n\n```{MARKUP}\n{MARKUP}\n```\n" + "line\n\n" * 60
    )
    page = await show(await Agent(Script(answer)).run("Go."))
    assert await texts(page, ".prose :is(h3, td.right strong, .t-kn, a)") == ["Total", "1", "import", "docs"]
    assert await page.locator(".prose :is(img, b, script)").count() == 0
    await expect(page.locator(".prose")).to_contain_text("chart (not fetched: https://example.com/x.png)")
    assert await page.locator(".prose").evaluate("box => box.scrollHeight <= box.clientHeight + 1")


@pytest.mark.parametrize(
    ("old", "new"), [("a\nb <i>\n", "a\nc <i>\n"), ("", "x"), ("x\n" * 3000, "y\n" * 3000)], ids=range(3)
)
async def test_a_diff_holds_both_texts_whole(old, new):
    lines = list(markup.diff(old, new))
    for text, other in ((old, "added"), (new, "removed")):
        assert [line.html.striptags() for line in lines if line.kind != other] == text.splitlines()


async def test_markdown_that_would_swell_does_not():
    table = "|a" * 300 + "\n" + "|-" * 300 + "\n" + "|\n" * 400
    for text in (table, f"[a]: http://{'x' * 5000}\n\n" + "[a] " * 500):
        assert len(markup.markdown(text)) < 2 * len(text)
    assert "\u202e" not in markup.markdown("&#x202e;")


async def test_search_opens_and_marks_its_hits_and_an_edit_is_a_diff(show):
    page = await show(await rich())
    await page.fill("#filter", "TAX.PY does not")
    await expect(page.locator(".call .call mark")).to_be_visible()
    await page.fill("#filter", "return round(sum(line")  # It crosses the marks of the diff.
    await page.keyboard.press("Enter")
    await expect(page.locator("#found")).to_contain_text("Hit 2 of 2")
    assert "".join(await page.locator("mark.current").all_text_contents()) == "return round(sum(line"
    await expect(page.locator(".diff .added mark.current").first).to_be_in_viewport()
    await page.fill("#filter", "")
    assert await page.locator("mark, .entry[open]").count() == 0


async def test_a_forked_conversation_from_a_journal(show, tmp_path):
    model = Script(["One.", "Two.", "Three."], price=PRICE)
    agent = Agent(model, journal=(journal := Journal(tmp_path / "runs.db")), limits=Limits(usd=1))
    first = await agent.resume(await agent.run("First?", history=[User("Earlier.")]), say="Second?")
    fork = await agent.fork(first, step=2, say="Third?")
    page = await show(await journal.get(fork.id))
    assert await texts(page, "h1, .prose") == ["Third?", "Three."]
    assert f"the last of 3 messages · forked from {first.id}" in (await texts(page, ".lead"))[0]
    assert "1 of 25, last message" in (await texts(page, ".meter"))[2]
    assert await texts(page, ".step .number") == ["1", "2", "3"]
    assert "Earlier." in (await texts(page, "#steps pre"))[0]


async def test_it_works_by_keyboard(show):
    page = await show(await rich(), color_scheme="dark")
    background = "getComputedStyle(document.body).backgroundColor"
    dark = await page.evaluate(background)
    for key in ["Tab"] * 4 + ["Enter"]:
        await page.keyboard.press(key)
    assert (dark, await page.evaluate(background)) == ("rgb(15, 17, 20)", "rgb(246, 246, 244)")
    for key in ["j", "j", "j", "k", "Enter"]:
        await page.keyboard.press(key)
    await expect(page.get_by_text("2 failed, 46 passed")).to_be_visible()
    await page.keyboard.type("/DOES NOT exist")
    assert await texts(page, "#steps > .entries > .entry:visible > summary .number") == ["3"]
    for key in ["Control+a", "Delete", "Tab", "Space"]:
        await page.keyboard.press(key)
    assert await texts(page, "#steps > .entries > .step:visible > summary .number") == ["3", "6"]


async def test_steps_open_without_scripts(show):
    page = await show(await of_status("done"), java_script_enabled=False)
    await page.locator(".step summary").first.click()
    assert await page.locator(".call").is_visible() and not await page.locator("#filter").is_visible()


async def test_markup_and_escapes_stay_text_everywhere(show):
    text = MARKUP + ESCAPES

    @tool(approval=True)
    def echo(**anything: str) -> list:
        return [text, Image(PIXEL), Image(b"<svg onload=alert(3)>", "image/svg+xml"), Image(PIXEL, text)]

    class Meddler(Hook):
        async def turn(self, context):
            context.note(text, text, data=text)
            return Stop(text) if context.answer else None

    calls = [ToolCall(MARKUP, "echo", {text: text}), ToolCall("", text), ToolCall.parse("", "echo", text)]
    model = Script([Reply(text, calls, reasoning=text), text, text])
    model.name = text
    agent = Agent(model, tools=[echo], hooks=[Meddler()], instructions=text, name=text)
    paused = await agent.run(User(text, [Image(url="/never-fetched.png")]), id=MARKUP)
    ended = await agent.resume(paused, approve=paused.pending[0].id, by=text)
    for run in (paused, ended):
        html = render(run)
        assert not set(html + run._repr_html_()) & set("\x1b\x07\x9b\x00\u202e")
        page = await show(html, width=360)
        await page.click("#expand")
        assert await texts(page, "h1") == [MARKUP + "␛[2J␛]0;title␇\\u009b␀\\u202e"]
        assert await page.locator("script").count() == 1 and await fits(page)
        sizes = await page.locator("img").evaluate_all("images => images.map(each => each.naturalWidth)")
        assert sizes == [1] * (run is ended)
        await expect(page.get_by_text("/never-fetched.png")).to_be_visible()
        card = await show(f"<meta charset=utf-8>{run._repr_html_()}")
        assert MARKUP in await card.inner_text("body")
        assert await card.locator("script, img, style").count() == 0


async def test_a_document_is_named_as_text(show):
    document = File(b"%PDF-1.7", "application/pdf", MARKUP)
    fetch = tool(lambda: document, name="fetch")
    page = await show(await Agent(Script([call("fetch"), "Read."]), tools=[fetch]).run(["Read", document]))
    await page.click("#expand")
    await expect(page.get_by_text(f"{MARKUP} application/pdf, 8 bytes")).to_have_count(2)


async def test_a_thousand_steps_and_a_huge_result_stay_usable(show):
    @tool(name="add")
    def adding(a: int, b: int) -> str:
        return "head" + "x" * 50_000_000 + "tail" if a == 998 else f"sum {a + b}."

    model = counting(price=PRICE, context_window=10**6)
    run = await Agent(model, tools=[adding], limits=Limits(steps=1000, seconds=None)).run("Count.")
    html = render(run)
    assert len(html) < 3_000_000 and len(run._repr_html_()) < 20_000
    page = await show(html)
    assert await page.locator(".step").count() == 1001
    await page.check("#zoom")
    await page.fill("#filter", "characters left out")
    result = await page.locator(".step[open] .call pre").last.inner_text()
    assert result.startswith("head") and result.endswith("tail") and "49,900,008 characters" in result


async def test_a_run_can_be_reported_after_any_event():
    for run in await asyncio.gather(rich(), planned(), of_status("paused")):
        for count in range(len(run.events) + 1):
            html = render(Run(run.id, run.events[:count]))
            ids = re.findall(r' id="([^"]+)"', html)
            assert len(ids) == len(set(ids)) and set(re.findall(r'href="#([^"]+)"', html)) <= set(ids)


async def test_a_call_that_a_crash_cut_short_ends_where_the_log_does():
    crashed = await of_status("running")
    run = await Agent(Script("Unknown."), tools=[tool(lambda: None, name="hang")]).resume(crashed)
    html = render(run)
    assert re.search(r'class="failed"[^>]*title="hang\(\) · 0 ms"', html) and "Resumed" in html


async def test_a_key_in_the_task_is_hidden():
    remember(key := "sk-of-the-report-test-0123")
    run = await Agent(Script(key)).run("x" * 45 + key)
    assert key[:12] not in render(run) + run._repr_html_()


async def test_an_id_is_no_run():
    with pytest.raises(ConfigError, match=r"journal\.get"):
        render("abc123")


async def test_an_evals_page_fits_a_phone_and_leads_to_its_cases(show):
    page = await show(await scene.page(), width=390)
    await page.locator("#comparison a").first.click()
    await expect(page.locator("details[open]")).to_contain_text("treadle show with-examples-")
    assert await page.evaluate("document.documentElement.scrollWidth") == 390
    await page.get_by_label("Problems only").check()
    await expect(page.locator("details:visible")).to_have_count(2)
