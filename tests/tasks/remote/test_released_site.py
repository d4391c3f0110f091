"""A site that still runs release 0.1.0, beside today's sites and coordinator."""

import pytest


@pytest.mark.slow
def test_it_trains_and_is_scored_and_only_the_others_are_sent_a_model(three, released):
    with three.site_process("south", env=released), three.serving("north"), three.serving("east"):
        summary = three.run({"name": "mixed"})
    assert summary.status == "promoted", summary.reason
    assert [site["rounds_accepted"] for site in summary.sites] == [4, 4, 4]
    assert [bool(site["uses"]) for site in summary.sites] == [True, False, True]
