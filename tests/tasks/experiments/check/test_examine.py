import pytest
import torch

from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.experiments.check.examine import examine
from jepaflow.tasks.experiments.check.plan import Options, plan

STEP = '    optimizer_state["optimizer"].step()\n'
RETURN = "    return optimizer_state, model, model_state"
BROKEN = {
    "no update": ({STEP: ""}, "no_update", "no weight moved in 11 steps"),
    "NaN": ({"loss.backward()": "(loss * torch.nan).backward()"}, "not_finite", "NaN or infinite after step 1"),
    "two values": ({RETURN: "    return model, model_state"}, "interface", "returned (Trainable, NoneType)"),
    "wrong order": ({RETURN: "    return model, optimizer_state, None"}, "interface", "(changed.py, line 23)"),
    "a copy": ({RETURN: "    return {}, __import__('copy').deepcopy(model), None"}, "interface", "in place"),
    "no batch": ({"return next(input_queue)": "next(input_queue)"}, "interface", "data_selection returned NoneType"),
    "no function": ({"def data_selection": "def selection"}, "interface", "must define data_selection"),
    "batch size": ({"return 16": "return 0.5"}, "interface", "get_batch_size returned 0.5"),
    "unseeded": (
        {RETURN: f"    model.head[1].bias.data += __import__('random').random()\n{RETURN}"},
        "not_repeatable",
        "same seed",
    ),
    "import": ({"USE_PYTORCH_DDP =": "raise OSError('no')\n_ ="}, "import", "OSError: no (changed.py, line 8)"),
    "exit": ({"USE_PYTORCH_DDP =": "raise SystemExit\n_ ="}, "import", "SystemExit"),
    "syntax": ({"import torch": "import torch("}, "import", "line 3"),
    "JAX": ({"import torch": "import jax"}, "import", "JAX submissions are not supported"),
    "exception": ({STEP: "    torch.ones(2) @ torch.ones(3)\n"}, "exception", "(changed.py, line 48)"),
}


@pytest.fixture(autouse=True)
def threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def cell_of(submission, workload="mnist", **options):
    (pair,) = plan(Options(submission=[submission], workload=[workload], **options))
    return examine(pair, lambda: None)


@pytest.mark.parametrize("name", BROKEN)
@pytest.mark.filterwarnings("ignore:Detected call")
def test_each_broken_submission_fails_with_its_own_reason(submission, name):
    edits, cause, said = BROKEN[name]
    cell = cell_of(submission(edits))
    assert (cell.result, cell.cause) == ("fail", cause)
    assert said in cell.reason


def test_a_warm_up_from_zero_passes_and_hides_no_fault(submission):
    from_zero = {"LinearLR(optimizer, 0.5, total_iters=4)": "LambdaLR(optimizer, lambda step: step / 100)"}
    assert cell_of(submission(from_zero)).result == "pass"
    noisy = {"import torch": "import random, torch", STEP: f"    model.head[1].bias.grad += random.random()\n{STEP}"}
    assert cell_of(submission(from_zero | noisy)).cause == "not_repeatable"


def test_statistics_and_ema_targets_do_not_count_as_moving(submission):
    with pytest.warns(UserWarning, match="Detected call"):
        assert cell_of(submission({STEP: ""}), "cifar", batch_size=4).cause == "no_update"


def test_the_spectral_loss_is_unsupported_under_a_submission_only(submission):
    cell = cell_of(submission(), "spectral")
    assert (cell.result, cell.cause) == ("unsupported", None)
    assert "backward" in cell.reason
    assert cell_of("muon", "spectral", batch_size=32, steps=2).result == "pass"


def test_a_folder_gives_its_submissions_and_their_search_spaces(submission, tmp_path):
    submission({"import torch": "import torch, shared"}, "all/first.py")
    submission(name="all/second/submission.py")
    for helper in ("all/shared.py", "all/_draft.py", "all/second/layers.py"):
        (tmp_path / helper).touch()
    (tmp_path / "all/second/tuning_search_space.json").write_text('[{"rho": 0.1}, {"rho": 0.2}]')
    pairs = plan(Options(submission=[str(tmp_path / "all")]))
    assert {pair.optimizer: pair.config.train.hyperparameters for pair in pairs} == {
        "first.py": {},
        "second": {"rho": 0.1},
    }


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"steps": 0}, "--steps"),
        ({"batch_size": 1}, "--batch-size"),
        ({"workload": ["mnest"]}, "Did you mean 'mnist'"),
        ({"workload": ["absent.py"]}, "absent.py"),
        ({"submission": ["adam"]}, "Did you mean 'adamw'"),
        ({"submission": ["absent.py"]}, "no file absent.py"),
        ({"search_space": "absent.json"}, "absent.json"),
    ],
)
def test_bad_options_are_refused(options, said):
    with pytest.raises(InputError, match=said):
        plan(Options(**options))


@pytest.mark.slow
def test_a_network_that_differs_between_paths_fails_on_each(tmp_path, monkeypatch):
    monkeypatch.setenv("JEPAFLOW_WORKSPACE", str(tmp_path / "workspace"))
    (tmp_path / "fickle.py").write_text(
        "import torch\n"
        "class Fickle(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        odd = torch.compiler.is_compiling() or torch.is_autocast_enabled('cpu') or len(x) == 4\n"
        "        return super().forward(x.flatten(1)) * (-1 if odd else 1)\n"
        "def build_network(shape, classes):\n"
        "    return Fickle(shape[1] * shape[2], classes)\n"
    )
    cell = cell_of("adamw", str(tmp_path / "fickle.py"), identical=True, batch_size=8, set=["train.device=cpu"])
    assert cell.cause == "paths_differ"
    compared = [each for each in cell.comparisons if each.result != "skipped"]
    assert {each.path for each in compared} >= {"bfloat16", "two ranks", "exported"}
    assert all(each.result == "fail" and max(each.gaps.values()) > 1 for each in compared)


def test_data_selection_may_hand_on_the_queue_itself(submission):
    drawing = "    model, batch = current_param_container, [next(batch), next(batch)][1]\n"
    path = submission(
        {"return next(input_queue)": "return input_queue", "    model = current_param_container\n": drawing}
    )
    assert cell_of(path, steps=2).result == "pass"


def test_a_submission_s_compiled_functions_run_eagerly(submission):
    compiled = "    torch.compile(lambda x: x + 1, backend=lambda graph, inputs: 1 / 0)(loss)\n"
    assert cell_of(submission({STEP: compiled + STEP})).result == "pass"
