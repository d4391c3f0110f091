"""A submission in the usual style. Tests break it, by replacing some of its text."""

import torch
from absl import logging
from algoperf import spec
from algorithmic_efficiency.pytorch_utils import pytorch_setup

USE_PYTORCH_DDP = pytorch_setup()[0]


def get_batch_size(workload_name):
    if workload_name == "mnist":
        return 16
    raise ValueError(workload_name)


def init_optimizer_state(workload: spec.Workload, model_params, model_state, hyperparameters, rng):
    optimizer = torch.optim.AdamW(model_params.parameters(), 4e-3, weight_decay=0)
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, 0.5, total_iters=4)
    return {"optimizer": optimizer, "scheduler": warmup}


def update_params(
    workload,
    current_param_container,
    current_params_types,
    model_state,
    hyperparameters,
    batch,
    loss_type,
    optimizer_state,
    eval_results,
    global_step,
    rng,
) -> spec.UpdateReturn:
    model = current_param_container
    logits, model_state = workload.model_fn(
        params=model,
        augmented_and_preprocessed_input_batch=batch,
        model_state=model_state,
        mode=spec.ForwardPassMode.TRAIN,
        rng=rng,
        update_batch_norm=True,
    )
    losses = workload.loss_fn(label_batch=batch["targets"], logits_batch=logits, mask_batch=batch.get("weights"))
    loss = losses["summed"] / losses["n_valid_examples"]
    loss.backward()
    optimizer_state["optimizer"].step()
    optimizer_state["optimizer"].zero_grad()
    optimizer_state["scheduler"].step()
    workload.metrics_logger.append_scalar_metrics({"loss": loss}, global_step)
    logging.info("step %d", global_step)
    return optimizer_state, model, model_state


def data_selection(
    workload, input_queue, optimizer_state, current_param_container, model_state, hyperparameters, global_step, rng
):
    return next(input_queue)
