"""Config: the views, the encoder and the objective."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveInt, model_validator

from jepaflow.configs.section import Section


def _rising(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("the lower value comes first")
    return pair


_Share = Annotated[float, Field(gt=0, le=1)]
_Positive = Annotated[float, Field(gt=0)]
# Not written out while 0, so that the fingerprints of other runs stay as they were.
_Unset = Annotated[float, Field(exclude_if=lambda value: not value)]
ShareRange = Annotated[tuple[_Share, _Share], AfterValidator(_rising)]
PositiveRange = Annotated[tuple[_Positive, _Positive], AfterValidator(_rising)]


class ViewsConfig(Section):
    """Each augmentation is turned off by 0 or false."""

    count: int = Field(2, ge=2, le=16, description="Views of each sample.")
    crop: ShareRange | Literal[False] | None = Field((0.5, 1.0), description="The share of the area that a view keeps.")
    window: int | None = Field(
        None, ge=8, description="`lejepa` on a mean-pooled convnet: train on pieces of the crop, so many pixels a side."
    )
    aspect: float = Field(0.29, ge=0, description="The largest |log| of a crop's aspect ratio.")
    flip: bool = Field(True, description="Mirror left and right.")
    turns: bool = Field(False, description="Quarter turns, for images without an up (satellite, microscope).")
    rotate: float = Field(0.0, ge=0, le=180, description="The largest rotation, in degrees.")
    shift: float = Field(0.0, ge=0, le=1, description="The largest shift, as a share of the side.")
    gamma: float = Field(0.5, ge=0, description="The largest |log| of the gamma exponent.")
    brightness: float = Field(0.4, ge=0, le=1, description="The largest relative change of brightness.")
    colour: float = Field(0.0, ge=0, le=1, description="The largest relative change of each channel on its own.")
    noise: float = Field(0.0, ge=0, description="The standard deviation of added noise.")
    stretch: float = Field(0.4, ge=0, le=1, description="Signals: the largest |log| of a window's playback speed.")
    echo: float = Field(0.8, ge=0, lt=1, description="Signals: the loudest echo, which reshapes beats, not their rate.")
    nearby: _Unset = Field(0.0, ge=0, description="`sensor_lejepa`: a window so many seconds away is the other view.")
    sensor_dropout: _Unset = Field(
        0.0, ge=0, lt=1, description="`sensor_lejepa`: the chance to drop a channel or group."
    )
    motion: _Unset = Field(
        0.0, ge=0, description="`sensor_lejepa`: the most of another window's `acc` that is mixed in."
    )


# Objectives that need a frozen model, and so a download or an earlier run.
ON_FROZEN = ("adapt", "distill")


class ModelConfig(Section):
    objective: str = Field("lejepa", description="One from the algorithms page, or `module:attribute`.")
    encoder: str = Field("convnet", description="`convnet`, `resnet18`, `vit` or `module:attribute`.")
    init: str = Field(
        "scratch", min_length=1, description="`scratch`, `champion`, a model URI, a safetensors file or `hf:ID`."
    )
    architecture: dict[str, Any] | None = Field(
        None, description="A Hugging Face network's description. `init: hf:ID` fills it in, and sets `encoder: hf`."
    )
    teacher: str | None = Field(None, min_length=1, description="What `distill` learns from: a model URI or `hf:ID`.")
    frozen: str | None = Field(
        None, pattern="^[0-9a-f]{64}$", description="The frozen backbone's or teacher's hash. A run fills it in."
    )
    width: int = Field(192, ge=8, description="The channels of the encoder's last layer (`resnet18` always has 512).")
    depth: PositiveInt = Field(4, description="The convnet's layers or the transformer's blocks.")
    norm: Literal["batch", "group"] = Field("batch", description="The convolutional encoders' normalisation.")
    patch: PositiveInt = Field(4, description="The transformer's patch side, in pixels or samples.")
    stem: Literal["linear", "conv"] = Field(
        "linear", description="What makes an image's patches: one linear map, or stride-2 layers (`patch` 2, 4, 8, …)."
    )
    heads: PositiveInt = Field(3, description="Attention heads, in the encoder and the predictor.")
    pooling: Literal["mean", "flatten", "published"] = Field(
        "mean", description="How tokens become one embedding. `init: hf:ID` sets `published`, that model's own way."
    )
    projector: tuple[PositiveInt, PositiveInt] = Field((256, 32), description="The projector's hidden and last width.")
    sigreg_weight: float = Field(0.05, ge=0, le=1, description="λ, SIGReg's share of the LeJEPA loss.")
    sigreg_directions: PositiveInt = Field(64, description="Random directions that SIGReg tests in each step.")
    pred_depth: PositiveInt = Field(3, description="The predictor's blocks.")
    pred_width: PositiveInt = Field(96, description="The predictor's width.")
    target_blocks: PositiveInt = Field(4, description="I-JEPA's target blocks in each image.")
    target_scale: ShareRange = Field((0.15, 0.2), description="A target block's share of the image.")
    target_aspect: PositiveRange = Field((0.75, 1.5), description="A target block's aspect ratio.")
    context_scale: ShareRange = Field((0.85, 1.0), description="The context block's share of the image.")
    ema: tuple[Annotated[float, Field(ge=0, le=1)], Annotated[float, Field(ge=0, le=1)]] = Field(
        (0.996, 1.0), description="The target encoder's momentum, from and to."
    )
    ema_ramp: _Share = Field(1.0, description="The share of the run over which that momentum rises.")
    ema_steps: PositiveInt | None = Field(
        None, description="The run that `ema` is meant for, in a site's steps; a shorter one lowers it to match."
    )
    mask_ratio: float = Field(0.5, gt=0, lt=1, description="Signals: the share of tokens hidden from the context.")
    query_mode: Literal["learned", "sinusoidal"] = Field("learned", description="Signals: the predictor's queries.")
    log_uniform_frac: float = Field(
        0.6, ge=0, le=1, description="The share of `lagged_jepa`'s lags that is log-uniform; the rest are `ptt_ms`."
    )
    temperature: _Positive = Field(0.1, description="`cross_contrastive` divides its cosines by this.")

    @model_validator(mode="after")
    def _heads_divide_widths(self) -> Self:
        for key in ("width", "pred_width") if self.encoder == "vit" else ():
            if getattr(self, key) % self.heads:
                raise ValueError(f"{key} ({getattr(self, key)}) must be a multiple of heads ({self.heads})")
        return self
