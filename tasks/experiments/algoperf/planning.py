"""Before a run with a submission: take its batch size, try it on noise, and refuse what cannot work."""

import numbers

import numpy as np
import torch
from torch import Tensor

from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.own_code import describe, short_name
from jepaflow.configs.training import SMALL_WORKLOADS
from jepaflow.models.batch import Batch
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.registry import build_objective
from jepaflow.models.seeding import seed_for
from jepaflow.tasks.experiments.algoperf.submission import BrokenSubmission, Submission, Unstorable
from jepaflow.tasks.training.assembly import Seeds, assemble
from jepaflow.tasks.training.device import choose_device
from jepaflow.tasks.training.loop import Training, train
from jepaflow.tasks.training.optimizers.base import is_submission

# A warm-up may start at zero, and momentum shows in the step after that.
STEPS, BATCH_SIZE = 3, 8
# These change a built-in optimizer or its schedule, and the layers' modes, none of which is ours under a submission.
OPTIMIZER_FAULTS = (
    *("lr_too_high", "lr_too_low", "scheduler_misconfigured", "batchnorm_eval_mode"),
    *("code_bug", "missing_zero_grad", "missing_step", "parameters_not_in_optimizer"),
)
PULSE_DELAY_MS = 250.0


class Noise:
    """A SampleSource that needs no data. Each sample is drawn when it is asked for, and is its own group."""

    def __init__(self, spec: InputSpec, count: int, seed: int) -> None:
        self._spec = spec
        self.ids = self.groups = np.arange(count) + (seed << 32)

    def __len__(self) -> int:
        return len(self.ids)

    def batch(self, rows: np.ndarray) -> Batch:
        ids, draw = torch.from_numpy(self.ids[rows]), torch.rand if self._spec.kind == "image" else torch.randn
        generators = (torch.Generator().manual_seed(seed_for(each)) for each in ids.tolist())
        tensors = {"x": torch.stack([draw(self._spec.shape, generator=generator) for generator in generators])}
        if self._spec.rate:
            tensors["ptt_ms"] = torch.full((len(ids),), PULSE_DELAY_MS)
        return Batch(tensors, ids, ids)


def plan_submission(config: Config, spec: InputSpec, samples: int) -> tuple[Config, tuple[str, ...]]:
    """The config with the submission's batch size, and notes. It takes a few steps on noise to find out."""
    name = short_name(config.train.optimizer)
    if config.federation.proximal:
        raise InputError(f"federation.proximal: {name} makes its own gradients, so none can be added. Set it to 0.")
    if faults := [each.fault for each in config.inject if each.fault in OPTIMIZER_FAULTS]:
        raise InputError(f"inject: {faults[0]} needs a built-in optimizer, which {name} is not. Remove it.")
    try:
        config, notes = with_batch_size(config)
        return config, (*notes, *_check_submission(config, spec, samples, name))
    except InputError as error:
        raise InputError(f"train.optimizer: {error}") from error
    except (Exception, SystemExit) as error:
        raise InputError(f"train.optimizer: {name} raised {describe(error)}.") from error


def _check_submission(config: Config, spec: InputSpec, samples: int, name: str) -> list[str]:
    submission = Submission(config.train.optimizer, choose_device(config.train.device))
    notes = [f"{name} sets its own rate, decay and clipping; `train.lr` and the like are not used"]
    if submission.has("prepare_for_eval"):
        notes.append("Its prepare_for_eval is called after the last round only: earlier rounds hold training weights")

    uninterrupted, accumulates = _train_on_noise(config, spec, samples, in_rounds=False)
    repeats = _same(uninterrupted, _train_on_noise(config, spec, samples, in_rounds=False)[0])
    if not repeats or submission.declares("update_params", "train_state"):
        why = "gives other weights each time" if not repeats else "is told the time, and if it acts on that"
        notes.append(f"{name} {why}{',' if repeats else ', so'} a resume or a replay cannot reproduce the weights")
    if config.train.ranks > 1 and not (repeats and accumulates):
        raise InputError(f"{name} must repeat itself and call backward() to be shared by ranks. Set train.ranks to 1.")

    fix = "Keep all state in what init_optimizer_state returns, or set federation.rounds to 1."
    try:
        kept = config.federation.rounds == 1 or _same(
            uninterrupted, _train_on_noise(config, spec, samples, in_rounds=True)[0]
        )
    except Unstorable as error:
        raise InputError(f"{name} cannot go on from one round to the next: {error}. {fix}") from None
    if repeats and not kept:
        raise InputError(
            f"{name} cannot go on from one round to the next: it trains differently once its state has been stored "
            f"and restored. Some must lie in a closure, a class or the gradients. {fix}"
        )
    return notes


def _train_on_noise(config: Config, spec: InputSpec, samples: int, *, in_rounds: bool) -> tuple[list[Tensor], bool]:
    """The weights, and whether `.grad` was ever filled. `in_rounds`, each step starts from stored state alone."""
    device, noise = choose_device(config.train.device), Noise(spec, samples, seed=0)
    total_steps, seeds = max(STEPS, config.train.steps), Seeds(submission=config.seed)
    filled: list[Tensor] = []

    def start(last: Training | None) -> Training:
        objective = build_objective(config, spec).to(device)
        objective.load_state_dict((last.objective if last else objective).state_dict())
        training = assemble(config, objective, spec, noise, total_steps, seeds, batch_size=BATCH_SIZE)
        training.optimizer.load_state(last.optimizer.state() if last else {})
        for weight in training.optimizer.inner.param_groups[0]["params"]:
            weight.register_post_accumulate_grad_hook(filled.append)
        return training

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        training = start(None)
        for number in range(STEPS):
            training = start(training) if in_rounds and number else training
            torch.manual_seed(number)
            next(train(training, range(number, number + 1)))
    return list(training.objective.weights().values()), bool(filled)


def _same(ours: list[Tensor], theirs: list[Tensor]) -> bool:
    return all(torch.equal(one.nan_to_num(), other.nan_to_num()) for one, other in zip(ours, theirs, strict=True))


def with_batch_size(config: Config) -> tuple[Config, tuple[str, ...]]:
    """The config with that size in it, and a note that says which was taken."""
    if not is_submission(config.train.optimizer):
        return config, ()
    submission, default = (
        Submission(config.train.optimizer, choose_device(config.train.device)),
        config.train.batch_size,
    )
    workload = config.name if config.workload.network else short_name(config.model.objective)
    small = config.workload.network in SMALL_WORKLOADS
    try:
        size = submission.call("get_batch_size", workload)
    except (LookupError, ValueError, NotImplementedError, AssertionError):
        size = None
    if size is None and not small:
        return config, (f"{submission.name} has no batch size for {workload}, so the default is used: {default}",)
    if size is not None and (not isinstance(size, numbers.Integral) or int(size) < 2):
        raise BrokenSubmission(
            f"get_batch_size returned {repr(size)[:40]}; it must return a whole number of 2 or more "
            f"({submission.name}, line {submission.line_of('get_batch_size')})."
        )
    if small or size is None:
        return config, (f"The small forms of AlgoPerf's workloads take batches of {default}, not get_batch_size's",)
    sized = config.model_copy(update={"train": config.train.model_copy(update={"batch_size": int(size)})})
    return sized, (f"{submission.name} sets the batch size for {workload}: {size}, not {default}",) * (size != default)
