"""FedProx (Li et al., 2020): add μ/2 · ‖w − w₀‖² to a site's loss, w₀ being the round's global weights."""

from torch import nn


class Proximal:
    """Adds the term's gradient, μ · (w − w₀), once a step, however many backward passes the objective makes."""

    def __init__(self, model: nn.Module, strength: float) -> None:
        self.strength = strength
        self.anchors = [(weight, weight.detach().clone()) for weight in model.parameters() if weight.requires_grad]

    def __call__(self) -> None:
        for weight, anchor in self.anchors:
            if weight.grad is not None:
                weight.grad.add_(weight.detach() - anchor, alpha=self.strength)
