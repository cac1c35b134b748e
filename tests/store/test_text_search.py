import pytest

from tests.support.console import make_group_silence
from tests.support.databases import create_postgres_database
from tests.support.records import make_alert, write_records
from worker.store import database
from worker.store.event_queries import EpisodeQuery, query_episodes
from worker.store.text_search import create_matcher

DECOMPOSED_NAME = "Ku\u0308hler 2"
NAMES = ["Pompe à eau", "Kühler", DECOMPOSED_NAME, "Łódź-Sør", "Жир", "a.c", "abc", "50% (x)\\", "泵", "nul\0"]
MATCHES_BY_SEARCH = {
    "EAU a": ["Pompe à eau"],
    "kuhler": ["Kühler", DECOMPOSED_NAME],
    "KU\u0308HL": ["Kühler", DECOMPOSED_NAME],
    "lodz-sor": ["Łódź-Sør"],
    "жИ": ["Жир"],
    "a.c": ["a.c"],
    "% (x)\\": ["50% (x)\\"],
    "泵": ["泵"],
    "l\0": ["nul\0"],
    "_": [],
    "[": [],
}


@pytest.mark.parametrize(("search", "expected"), MATCHES_BY_SEARCH.items())
def test_matcher_ignores_case_and_accents_and_takes_punctuation_literally(search, expected):
    assert list(filter(create_matcher(search), NAMES)) == expected


def test_database_matches_as_python_does(engine):
    check_database_matches(engine)


def test_database_with_a_legacy_encoding_matches_as_python_does(postgres_url):
    with create_postgres_database(postgres_url, "ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0") as url:
        engine = database.connect(url)
        check_database_matches(engine, skipped_name=DECOMPOSED_NAME)
        write_records(engine, alerts=[make_group_silence("Жир")])
        assert len(query_episodes(engine, EpisodeQuery(asset="Жир")).items) == 2
        engine.dispose()


def check_database_matches(engine, skipped_name=None):
    alerts = [
        make_alert(id=str(index), asset=name, summary="", sensors=())
        for index, name in enumerate(NAMES)
        if name != skipped_name
    ]
    write_records(engine, alerts=alerts)
    for search, expected in MATCHES_BY_SEARCH.items():
        episodes = query_episodes(engine, EpisodeQuery(search=search)).items
        assert [episode.asset for episode in reversed(episodes)] == [
            name for name in expected if name != skipped_name
        ], search
