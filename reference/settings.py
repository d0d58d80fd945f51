"""The resolved settings of a run. rules/schemas/settings.schema.json describes each one."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Literal


@dataclass(frozen=True)
class DataSettings:
    """The settings on which the content of a data set depends."""

    problem_scale: int
    n_categories: int
    n_instances_used_per_fractal: int
    n_fracts_per_vol: int
    variance_threshold: float
    val_split: int
    dataset_seed: int

    @property
    def edge(self) -> int:
        return 1 << self.problem_scale

    @property
    def classes(self) -> int:
        return self.n_categories + 1

    @property
    def points_per_instance(self) -> int:
        return self.edge**3 // 256

    @property
    def volumes(self) -> int:
        return self.n_categories * (self.n_instances_used_per_fractal // self.n_fracts_per_vol)

    @property
    def validation_volumes(self) -> int:
        return self.volumes * self.val_split // 100

    @property
    def training_volumes(self) -> int:
        return self.volumes - self.validation_volumes


@dataclass(frozen=True)
class Conflict:
    """Settings that are each valid but do not work together."""

    keys: tuple[str, ...]
    message: str


@dataclass(frozen=True)
class Settings(DataSettings):
    unet_bottleneck_dim: int
    unet_base_width: int
    group_norm_groups: int
    target_dice: float
    epochs: int
    training_seed: int
    optimizer: Literal["ADAM", "RMSProp"]
    starting_learning_rate: float
    min_learning_rate: float
    T_0: int
    T_mult: int
    disable_scheduler: bool
    input: Literal["dense", "sparse"]
    local_batch_size: int
    dc_num_shards: tuple[int, ...]
    device: Literal["auto", "cpu", "cuda", "xpu"]
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16"]
    dataloader_num_workers: int | Literal["auto"]
    activation_checkpointing: bool
    torch_compile: bool
    more_determinism: bool
    warmup_batches: int
    checkpoint_interval: int | Literal["auto"]
    async_save: bool

    @property
    def data(self) -> DataSettings:
        values = {field.name: getattr(self, field.name) for field in fields(DataSettings)}
        # JSON keeps 0 and 0.0 apart, and they must name the same data set.
        values["variance_threshold"] = float(self.variance_threshold)
        return DataSettings(**values)

    @property
    def levels(self) -> int:
        return self.problem_scale - self.unet_bottleneck_dim

    @property
    def bottleneck_edge(self) -> int:
        return 1 << self.unet_bottleneck_dim

    def conflicts(self) -> Iterator[Conflict]:
        if self.levels < 1:
            yield Conflict(
                ("problem_scale", "unet_bottleneck_dim"),
                f"problem_scale {self.problem_scale} and unet_bottleneck_dim {self.unet_bottleneck_dim} "
                "leave the U-Net no level. Make problem_scale the larger one.",
            )
        if self.unet_base_width % self.group_norm_groups:
            yield Conflict(
                ("unet_base_width", "group_norm_groups"),
                f"group_norm_groups {self.group_norm_groups} does not divide unet_base_width "
                f"{self.unet_base_width}. Make the width a multiple of the groups.",
            )
        if self.validation_volumes < 1:
            yield Conflict(
                ("n_instances_used_per_fractal", "n_fracts_per_vol", "n_categories", "val_split"),
                f"{self.volumes} volumes leave none for validation. Raise n_instances_used_per_fractal, "
                "n_categories or val_split, or lower n_fracts_per_vol.",
            )
        if self.min_learning_rate > self.starting_learning_rate:
            yield Conflict(
                ("min_learning_rate", "starting_learning_rate"),
                f"min_learning_rate {self.min_learning_rate:g} is above starting_learning_rate "
                f"{self.starting_learning_rate:g}. Lower it.",
            )
        if self.precision == "tf32" and self.device == "cpu":
            yield Conflict(("precision", "device"), "a CPU has no tf32. Use precision fp32.")
