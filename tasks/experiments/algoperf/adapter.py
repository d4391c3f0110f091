"""A submission as one more optimizer of the training loop."""

import collections
import contextlib
import functools
import re
import time
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.models.batch import Batch
from jepaflow.models.objectives.base import Objective, Outcome
from jepaflow.tasks.experiments.algoperf import state as stored_state
from jepaflow.tasks.experiments.algoperf.facade import Facade, SmallFacade, Trainable, rng_for, set_dropout, to_algoperf
from jepaflow.tasks.experiments.algoperf.small.forms import SmallForm
from jepaflow.tasks.experiments.algoperf.submission import BrokenSubmission, Submission, Unsupported
from jepaflow.tasks.training.assembly import SubmissionContext
from jepaflow.tasks.training.optimizers.base import Optimizer, StepContext

# A module's variables of these types are part of its state.
VARIABLES = (*stored_state.PLAIN, dict, list, Tensor)


class InputQueue:
    """A step's first batch is the loop's own. Further ones come from beyond the last step."""

    def __init__(self, context: SubmissionContext) -> None:
        self._context = context
        self.waiting: Batch | None = None
        self.extra = 0

    def __iter__(self) -> "InputQueue":
        return self

    def __next__(self) -> dict[str, Any]:
        batch, self.waiting = self.waiting, None
        if batch is None:
            batch, self.extra = self._context.batch(self._context.total_steps + self.extra), self.extra + 1
        return to_algoperf(batch)


class _PlaceholderOptimizer(torch.optim.Optimizer):
    """What the fault recorder watches, since a submission may have several torch optimizers, or none."""

    def step(self, closure: Any = None) -> Any:
        return None


class Submitted(Optimizer):
    follows_schedule = False

    def __init__(self, objective: Objective, config: Config, context: SubmissionContext) -> None:
        self._model, self._context = Trainable(objective), context
        self._weights: list[Tensor] = [weight for weight in self._model.parameters() if weight.requires_grad]
        super().__init__(objective, _PlaceholderOptimizer(self._weights, {"lr": None}), None)
        self._submission = Submission(config.train.optimizer, self._weights[0].device)
        if type(objective).backward is not Objective.backward:
            raise Unsupported(
                f"the {config.model.objective.rpartition('/')[2]} loss makes its own backward pass, in chunks, and a "
                "submission calls backward itself. Use a built-in optimizer."
            )
        self._wants_train_state = self._submission.declares("update_params", "train_state")
        facade = SmallFacade if isinstance(objective, SmallForm) else Facade
        self._workload, self._queue = facade(self._model, config, context), InputQueue(context)
        self._hyperparameters = _named(config.train.hyperparameters)
        set_dropout(objective, getattr(self._hyperparameters, "dropout_rate", None))
        self._params: nn.Module = self._model
        self._model_state: Any = None
        self._training_weights: list[Tensor] = []
        self._eval_results: list[tuple[int, dict[str, float]]] = []
        self._steps_taken, self._seconds, self._last_evaluation = 0, 0.0, 0.0
        self._state = self._call("init_optimizer_state", model_params=self._model)

    def step(self, context: StepContext) -> Outcome:
        began, self._steps_taken = time.perf_counter(), context.number
        self._restore_training_weights()
        self._workload.outcome, self._queue.waiting = None, context.batch
        batch = self._call("data_selection", input_queue=self._queue, **self._progress())
        if batch is None:  # anything else is for `update_params` to read: LAWA passes on the queue itself
            raise self._broken("data_selection", batch, "a batch, such as next(input_queue)")
        train_state = {"train_state": self._train_state()} if self._wants_train_state else {}
        with self._recorded(context):
            self._update("update_params", batch=batch, **train_state)
        if self._returned_a_copy():
            raise BrokenSubmission(
                f"{self._submission.name}: update_params must change the model in place, not a copy."
            )
        self._steps_taken, self._seconds = context.number + 1, self._seconds + time.perf_counter() - began
        outcome = self._workload.outcome or self._evaluation_loss(context.batch)
        logged, self._workload.metrics_logger.latest = self._workload.metrics_logger.latest, {}
        return replace(outcome, terms={**outcome.terms, **logged})

    def to_evaluation_weights(self) -> bool:
        """A run's rounds exchange the training weights: a submission that swapped its own back in would ignore theirs.

        BatchNorm's statistics are the submission's to look after.
        """
        due = self._context.scoring or self._steps_taken == self._context.total_steps
        if due and self._submission.has("prepare_for_eval"):
            self._restore_training_weights()
            self._update("prepare_for_eval")
            if self._returned_a_copy():
                self._training_weights = [tensor.detach().clone() for tensor in _tensors(self._model)]
                _copy(_tensors(self._params), self._model)
        return False

    def evaluated(self, steps_taken: int, metrics: Mapping[str, float]) -> None:
        clock = dict.fromkeys(("score", "accumulated_submission_time"), self._seconds)
        self._eval_results.append((steps_taken, {**metrics, **clock}))
        self._last_evaluation = time.time()

    def state(self) -> dict[str, Tensor]:
        if self._steps_taken == self._context.total_steps:  # no round is left to go on from it
            return {}
        return stored_state.capture(self._everything(), self._model, self._given())

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        if state:
            found = stored_state.restore(self._everything(), state, self._model, self._given())
            self._state, self._model_state, self._queue.extra, self._seconds, variables = found
            vars(self._submission.module).update(variables)

    def _everything(self) -> list[Any]:
        variables = {
            name: value
            for name, value in vars(self._submission.module).items()
            if type(value) in VARIABLES and not name.startswith("__")
        }
        # Without the clock, the same round always stores the same bytes.
        seconds = self._seconds if self._wants_train_state else 0.0
        return [self._state, self._model_state, self._queue.extra, seconds, variables]

    def _given(self) -> dict[str, object]:
        return {"workload": self._workload, "queue": self._queue, "objective": self._model.objective}

    def _call(self, function: str, **arguments: Any) -> Any:
        rng = rng_for(self._context.seed, function, self._steps_taken)
        common = {"workload": self._workload, "model_state": self._model_state, "rng": rng}
        try:
            return self._submission.call(function, hyperparameters=self._hyperparameters, **common, **arguments)
        except AttributeError as error:
            if error.name and error.obj is self._hyperparameters and (error.obj or _reads_hyperparameter(error)):
                error.args = (f"{error}. Give a search space that has it, or set train.hyperparameters.{error.name}",)
            raise

    def _progress(self) -> dict[str, Any]:
        return {
            "current_param_container": self._params,
            "optimizer_state": self._state,
            "global_step": self._steps_taken,
        }

    def _update(self, function: str, **arguments: Any) -> None:
        returned = self._call(
            function,
            current_params_types=self._workload.model_params_types,
            loss_type=self._workload.loss_type,
            eval_results=self._eval_results,
            **self._progress(),
            **arguments,
        )
        if not (isinstance(returned, tuple | list) and len(returned) == 3 and isinstance(returned[1], nn.Module)):
            raise self._broken(function, returned, "(optimizer_state, params, model_state)")
        self._state, self._params, self._model_state = returned

    def _broken(self, function: str, returned: Any, wanted: str) -> BrokenSubmission:
        shape = type(returned).__name__
        if isinstance(returned, tuple | list):
            shape = f"({', '.join(type(item).__name__ for item in returned[:8])})"
        where = f"{self._submission.name}, line {self._submission.line_of(function)}"
        return BrokenSubmission(f"{function} returned {shape}; it must return {wanted} ({where}).")

    def _train_state(self) -> Mapping[str, Any]:
        latest = self._eval_results[-1][1] if self._eval_results else None
        return MappingProxyType(
            {
                "accumulated_submission_time": self._seconds,
                "is_time_remaining": self._seconds < self._workload.max_allowed_runtime_sec,
                "last_eval_time": self._last_evaluation,
                "last_step_end_time": time.time(),
                "training_complete": False,
                "validation_goal_reached": bool(latest and self._workload.has_reached_validation_target(latest)),
                "test_goal_reached": bool(latest and self._workload.has_reached_test_target(latest)),
            }
        )

    def _returned_a_copy(self) -> bool:
        """Whether the submission handed back a model with weights of its own, such as their average."""
        return self._params is not self._model and next(self._params.parameters()) is not next(self._model.parameters())

    def _restore_training_weights(self) -> None:
        if self._training_weights:
            _copy(self._training_weights, self._model)
            self._training_weights = []

    @torch.no_grad()
    def _evaluation_loss(self, batch: Batch) -> Outcome:
        """The loss of a step in which the submission made no forward pass."""
        outcome = self._model.eval()(batch, torch.Generator().manual_seed(0))
        self._model.train()
        return outcome

    @contextlib.contextmanager
    def _recorded(self, context: StepContext) -> Iterator[None]:
        """Show a recorder the step's rate, its first gradients, which may since have been cleared, and its update."""
        if context.show_gradients is None:
            yield
            return
        first: dict[Tensor, Tensor] = {}

        def keep(weight: Tensor, gradient: Tensor) -> None:
            first.setdefault(weight, gradient)

        self._copy_settings()
        marks = [(weight, weight.detach().clone()) for weight in (self._weights[0], self._weights[-1])]
        with contextlib.ExitStack() as hooks:
            for weight in self._weights:
                hooks.enter_context(weight.register_hook(functools.partial(keep, weight)))
            yield
        left = {weight: weight.grad for weight in first}
        for weight, gradient in first.items():
            weight.grad = gradient.detach()
        context.show_gradients()
        for weight, own in left.items():
            weight.grad = own
        if not all(torch.equal(*mark) for mark in marks):
            self.inner.step()

    def _copy_settings(self) -> None:
        parts = self._state.values() if isinstance(self._state, Mapping) else self._state
        found = parts if isinstance(parts, collections.abc.Collection) else [parts]
        groups = [group for each in found if isinstance(each, torch.optim.Optimizer) for group in each.param_groups]
        if rated := [group for group in groups if group.get("lr") is not None]:
            fastest = max(rated, key=lambda group: group["lr"])
            self.inner.param_groups[0] |= {key: fastest[key] for key in fastest.keys() & {"lr", "betas", "eps"}}


def _named(hyperparameters: Mapping[str, Any]) -> Any:
    """A named tuple; or None where there are none, as under AlgoPerf's rules for self-tuning."""
    try:
        kind = collections.namedtuple("Hyperparameters", hyperparameters)  # type: ignore[misc]
    except ValueError as error:
        raise InputError(f"train.hyperparameters: {error}.") from None
    return kind(**hyperparameters) if hyperparameters else None


def _reads_hyperparameter(error: AttributeError) -> bool:
    """Without hyperparameters the submission is handed None, which anything else may be too."""
    return bool(re.search(rf"(hyper|hp)\w*\.{error.name}", traceback.extract_tb(error.__traceback__)[-1].line or ""))


def _tensors(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


@torch.no_grad()
def _copy(values: list[Tensor], model: nn.Module) -> None:
    for tensor, value in zip(_tensors(model), values, strict=True):
        tensor.copy_(value)
