from supervisord_lite.policy.schedule import Schedule


def test_each_item_is_woken_once_at_the_earliest_time_that_was_asked_for():
    schedule = Schedule()
    for item, time in (("a", 5), ("a", 3), ("a", 9), ("b", 4), ("c", 1), ("d", 20)):
        schedule.wake_by(item, time)
    schedule.forget("c")
    assert (schedule.next_time(), schedule.take_due(10)) == (3, ["a", "b"])
    assert schedule.next_time() == 20


def test_superseded_times_do_not_pile_up():
    schedule = Schedule()
    for time in range(10_000, 0, -1):
        schedule.wake_by("a", time)
    assert len(schedule._heap) < 100
    assert schedule.take_due(10_000) == ["a"]
