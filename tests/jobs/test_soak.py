from tests.jobs.soak import sandbox, soak


def test_no_job_is_lost_or_runs_in_two_places_when_workers_and_the_server_die(store, request):
    postgres = None if store.url.startswith("/") else request.getfixturevalue("postgres")
    with sandbox() as other_box:
        counts = soak(store, other_box, postgres, jobs=400, workers=4, kills=6, seed=1)
    assert counts["done"] + counts["dead"] == 400
    assert counts["dead"] >= 8
