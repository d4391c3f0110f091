import pytest

from jepaflow.configs.support.errors import InputError
from jepaflow.flows.runtime.prefect_ui import markdown
from jepaflow.flows.runtime.servers.deployments import plan_deployments


def test_each_file_is_a_deployment_by_its_absolute_path_beside_one_for_every_flow(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.yaml").write_text("{extends: digits, name: R&D, schedule: {interval: 6h}}")
    first, *others = plan_deployments(["a.yaml"])
    assert (first.name, first.config, first.schedule.interval) == ("R-D", str(tmp_path / "a.yaml"), 21600)
    assert [(each.flow, each.config) for each in others] == [(f, None) for f in ("pretrain", "sweep", "check", "drill")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("extends: digits", "a.yaml: digits is called 'digits' too"),
        ("extends: images", "a.yaml: data.source: is not set"),
        ("{extends: digits, name: a, notify: {webhook: $UNSET_HOOK}}", "a.yaml: notify.webhook"),
    ],
)
def test_a_file_that_could_never_run_is_refused_at_once(tmp_path, content, message):
    (tmp_path / "a.yaml").write_text(content)
    with pytest.raises(InputError, match=message):
        plan_deployments(["digits", str(tmp_path / "a.yaml")])


def test_users_text_stays_text_in_an_artifact():
    from markdown_it import MarkdownIt

    text = "# <img src=x> *a* [b](c) `d` | e &amp; ![f](g)"
    page = MarkdownIt().enable("table").render(markdown(text, ["name"], [[text]], "http://127.0.0.1:5000/#/a"))
    assert page.count("# &lt;img src=x&gt; *a* [b](c) `d` | e &amp;amp; ![f](g)") == 2
    assert (page.count("<td>"), page.count("<a ")) == (1, 1)
