import gc

import pytest

from treadle.lazy import MANY_OBJECTS, without_gc


@pytest.fixture(autouse=True)
def collector_as_it_was():
    yield
    gc.enable()
    gc.unfreeze()


@pytest.mark.parametrize("collecting", [True, False])
def test_a_failed_import_leaves_the_collector_as_the_program_set_it(collecting):
    gc.enable() if collecting else gc.disable()
    with pytest.raises(ImportError), without_gc():
        import a_package_that_is_not_there  # noqa: F401
    assert gc.isenabled() == collecting


def test_what_the_program_froze_stays_frozen():
    gc.freeze()
    with without_gc():
        made = [[] for _ in range(2 * MANY_OBJECTS)]
    assert gc.get_freeze_count() > 0
    assert any(each is made for each in gc.get_objects())


def test_garbage_from_an_import_is_still_collected():
    with without_gc():
        made = [[] for _ in range(2 * MANY_OBJECTS)]
        for each in made:
            each.append(each)
    del made, each
    assert gc.collect() >= 2 * MANY_OBJECTS
