"""What every store must do. Each test runs on SQLite and on Postgres."""

import logging
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.memory.conftest import texts, topical
from treadle.core.errors import ConfigError


def test_facts_are_set_read_replaced_and_forgotten(memory, opened, location):
    memory.set("city", "Oslo")
    memory.set("sizes", {"shoe": 42, "hats": [None, True]})
    memory.set("city", "Bergen")
    assert opened(location).facts() == {"city": "Bergen", "sizes": {"shoe": 42, "hats": [None, True]}}
    assert memory.get("city") == "Bergen"
    assert (memory.forget("city"), memory.forget("city")) == (1, 0)
    assert (memory.get("city"), memory.get("city", "?")) == (None, "?")


def test_items_are_listed_paged_edited_and_forgotten(opened, location):
    memory = opened(location, embedder=topical)
    ids = [memory.add(text) for text in ("my cat", "my car", "my bill", "my doctor")]
    assert memory.add("my cat") == ids[0]
    assert texts(memory.items(2)) == ["my doctor", "my bill"]
    assert texts(memory.items(before=ids[2])) == ["my car", "my cat"]
    [hit] = memory.search("kitten", limit=1)
    assert (hit.id, hit.text, hit.kind, hit.run) == (ids[0], "my cat", "added", None)

    memory.edit(hit, "my physician")
    assert memory.item(hit.id).text == "my physician"
    assert set(texts(memory.search("clinic", 2))) == {"my physician", "my doctor"}
    assert "my cat" not in texts(memory.search("cat"))
    memory.edit(hit.id, "my doctor")
    assert texts(memory.items()) == ["my bill", "my car", "my doctor"]

    assert memory.forget(hit, ids[1], "my bill") == 3
    assert (memory.items(), memory.search("my"), memory.item(ids[1])) == ([], [], None)
    with pytest.raises(ConfigError, match="has no item"):
        memory.edit(hit, "anything")


def test_the_scratchpad_is_read_and_replaced(memory):
    memory.set_scratchpad("one")
    memory.set_scratchpad("two")
    assert memory.scratchpad() == "two"
    memory.set_scratchpad("")
    assert (memory.scratchpad(), memory.scopes()) == ("", [])


def test_scopes_share_nothing(opened, location):
    ann = opened(location, scope="ann", embedder=topical)
    others = [ann.scoped(name) for name in ("Ann", "ann ", "ann\0", "a%", 7, uuid.UUID(int=1))]
    ann.set("pet", "cat")
    ann.set_scratchpad("likes cats")
    item = ann.add("a cat called Tom")
    assert ann.search("kitten")
    for other in others:
        other.add("a red car")
        assert texts(other.search("cat Tom")) in ([], ["a red car"])
        assert (other.facts(), other.scratchpad(), other.item(item)) == ({}, "", None)
        assert other.forget("pet", item, "a cat called Tom") == 0
        with pytest.raises(ConfigError):
            other.edit(item, "mine now")
    assert ann.scopes() == sorted(each.scope for each in [ann, *others])
    for other in others:
        other.clear()
    assert (ann.scopes(), ann.get("pet"), ann.scratchpad()) == (["ann"], "cat", "likes cats")
    assert texts(ann.search("kitten")) == ["a cat called Tom"]
    ann.clear()
    assert (ann.scopes(), ann.search("kitten")) == ([], [])


def test_nul_and_surrogates_survive(opened, location):
    memory = opened(location, embedder=topical)
    odd = "left\0right \ud83d\ude00 \udc80 😀 cat\r\n"
    memory.set(odd, odd)
    memory.set_scratchpad(odd)
    memory.add(odd)
    assert (memory.facts(), memory.scratchpad(), texts(memory.items())) == ({odd: odd}, odd, [odd])
    for query in ("left", "right", "kitten", odd):
        assert texts(memory.search(query)) == [odd]


def test_keywords_ignore_case_accents_and_endings_in_any_script(memory):
    cases = {
        "INVOICE": "Two invoices are overdue",
        "zurich": "Landed in Zürich",
        "strasse": "Lange Straße",
        "москва": "Город Москва",
        "東京": "明日は東京に行きます",
        "किताब": "यह किताब अच्छी है",
        "err_4711": "failed with ERR-4711",
        "Who is Will?": "Will runs sales",
    }
    for text in cases.values():
        memory.add(text)
    assert {query: texts(memory.search(query)) for query in cases} == {q: [t] for q, t in cases.items()}
    assert memory.search("zebra") == memory.search("  ") == memory.search("?!") == []


def test_a_query_is_never_syntax(memory):
    memory.add("the needle")
    memory.add("hay")
    syntax = [*"\"'*^:()&|!-+{}\\%§\0;", " NOT ", " AND ", " OR ", " NEAR(", "words:", "<->", "%s", ":scope"]

    @settings(max_examples=40)
    @given(st.lists(st.sampled_from(syntax)), st.lists(st.sampled_from(syntax)))
    def check(before, after):
        assert texts(memory.search(f"{''.join(before)} needle {''.join(after)}")) == ["the needle"]

    check()


def test_a_rare_word_outranks_common_ones_however_old(memory):
    memory.add("order status for Okonkwo")
    memory.add("Okonkwo phoned")
    for number in range(220):
        memory.add(f"order status {number}")
    assert texts(memory.search("order status Okonkwo", 2)) == ["order status for Okonkwo", "Okonkwo phoned"]
    assert len(memory.search("order", 500)) == 221


def test_a_hit_is_the_passage_that_matched(opened, location):
    memory = opened(location, embedder=topical)
    text = "filler " * 600 + "the sedan is blue " + "filler " * 600
    item = memory.add(text)
    for each, query in [(memory, "automobile"), (opened(location), "blue")]:
        [hit] = each.search(query, 1)
        assert hit.id == item and "the sedan is blue" in hit.text and len(hit.text) <= 700
    assert memory.item(item).text == text


def test_one_memory_sees_what_another_adds_and_forgets(opened, location):
    reader, writer = opened(location, embedder=topical), opened(location, embedder=topical)
    writer.add("a car")
    cats = [writer.add(f"cat {number}") for number in range(40)]
    assert len(reader.search("kitten", 3)) == 3
    writer.forget(*cats)
    writer.add("a bill")
    assert texts(reader.search("payment", 1)) == ["a bill"]
    assert texts(reader.search("kitten feline sedan", 1)) == ["a car"]


def test_changing_the_embedder_loses_nothing(opened, location):
    embedders = [
        lambda batch: topical(batch),
        None,
        lambda batch: [vector[::-1] for vector in topical(batch)],  # The same name and width.
        lambda batch: [vector * 2 for vector in topical(batch)],
        lambda batch: topical(batch),
    ]
    opened(location).add("my cat")
    for number, embedder in enumerate(embedders):
        memory = opened(location, embedder=embedder)
        memory.add(f"car {number}")
        assert memory.by_meaning == bool(embedder)
        assert texts(memory.search("kitten" if embedder else "cat", 1)) == ["my cat"]
        assert len(memory.search("sedan" if embedder else "car", number + 1)) == number + 1


def test_a_passage_is_embedded_once(opened, location):
    seen = []

    def counting(batch):
        seen.extend(batch)
        return topical(batch)

    opened(location).add("my cat")
    for _ in range(2):
        assert opened(location, embedder=counting).search("kitten")
    assert seen.count("my cat") == 1


def test_a_failing_embedder_leaves_recall_by_keyword_and_says_so(opened, location, caplog):
    def broken(batch):
        raise OSError("no route")

    memory = opened(location, embedder=broken)
    memory.add("my cat")
    with caplog.at_level(logging.WARNING):
        assert texts(memory.search("cat")) == ["my cat"]
    assert not memory.by_meaning and "by keyword" in caplog.text and "no route" in caplog.text


def test_many_start_write_and_search_at_once(opened, location):
    def work(number):
        memory = opened(location, embedder=topical)
        for each in range(5):
            memory.add(f"cat {number} {each}")
            memory.add("the same cat")
            memory.set("last", number)
            assert memory.search("kitten")

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert len(opened(location, embedder=topical).search("kitten", 100)) == 31
