"""A fitted model as one safetensors file, with its settings as JSON in the header. Loading runs no code from it."""

import hashlib
import json
from dataclasses import asdict, dataclass, fields, is_dataclass
from os import PathLike
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from cdeite import encoders, heads
from cdeite.diagnostics.calibration import Calibration
from cdeite.diagnostics.positivity import Positivity
from cdeite.estimators import presets
from cdeite.estimators.catalogue import catalogue
from cdeite.estimators.estimator import Estimator
from cdeite.estimators.model import Model
from cdeite.estimators.standalone import Standalone
from cdeite.models.base import Committee, Member
from cdeite.models.data import TrainingData
from cdeite.models.state_space import LinearStateSpace
from cdeite.strategies.auxiliary import rebuild_followers
from irregular_data.archive import read_archive, write_archive
from irregular_data.errors import DataError, lists_options
from irregular_data.layout import Layout
from irregular_data.scaling import Scaling
from solvers.choice import Solver
from solvers.seeding import Seeded

FORMAT = 3
OPTIONS = ("horizon", "seed", "networks", "epochs", "events", "usual_care")

Rest = tuple[Calibration, Positivity, float]  # What a fitted model holds beside its forecasters, with the horizon.


@dataclass
class AbsentHead(heads.Head):
    """Stands for a user's own head, which forecasts do not need and a file cannot hold."""

    name: str
    diffusion: bool = False  # type: ignore[misc]

    def prepare(self, data: TrainingData) -> None:
        raise DataError(
            f"This model was trained with the head {self.name}. Build a new Estimator with it to fit again."
        )


def save(model: Model, path: str | PathLike[str]) -> None:
    fitted = model.fitted
    own = _describe_parts(model) if isinstance(model, Estimator) else _describe_members(cast(Standalone, model))
    description = {"format": FORMAT, "scaling": asdict(fitted.scaling), **own}
    arrays = {"calibration": fitted.calibration.ratios} | {
        f"support.{name}": array for name, array in fitted.support.arrays().items()
    }
    tensors = {name: torch.tensor(array) for name, array in arrays.items()}
    tensors |= {f"ensemble.{name}": tensor.cpu().contiguous() for name, tensor in fitted.ensemble.state_dict().items()}
    text = json.dumps(description, default=lambda number: number.item())
    header = {"cdeite": text, "sha256": _digest(text, tensors)}
    write_archive(path, {name: tensor.numpy() for name, tensor in tensors.items()}, header)


@lists_options
def load(path: str | PathLike[str], device: str | torch.device = "cpu") -> Model:
    """Open a saved model on this device, whichever it was fitted on."""
    description, tensors = _read(Path(path).expanduser())

    def section(prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

    scaling, horizon = Scaling.from_dict(description["scaling"]), description["options"]["horizon"]
    support = Positivity.from_arrays(
        {name: part.numpy() for name, part in section("support.").items()}, scaling, horizon
    )
    rest = (Calibration(tensors["calibration"].numpy()), support, horizon)
    with Seeded(0):
        model = (_from_members if "members" in description else _from_parts)(description, scaling, device, rest)
    model.fitted.ensemble.load_state_dict(section("ensemble."))
    return model


def _describe_parts(model: Estimator) -> dict[str, Any]:
    if not _is_own(model.encoder, encoders):
        raise DataError(f"The encoder {model.encoder!r} could not be rebuilt from a file. Save with ODE, CDE or SDE.")
    kept = [head if _is_own(head, heads) else AbsentHead(type(head).__name__, head.diffusion) for head in model.heads]
    return {
        "estimator": type(model).__name__ if _is_own(model, presets) else "Estimator",
        "encoder": _describe(model.encoder),
        "heads": [_describe(head) for head in kept],
        "solver": asdict(model.solver),
        "options": {name: getattr(model, name) for name in OPTIONS},
        "linear": model.ensemble.linear and model.ensemble.linear.columns,
        "followers": {name: follower.settings for name, follower in model.ensemble.followers.items()},
        "unstated": model.fitted.unstated,
    }


def _from_parts(description: dict[str, Any], scaling: Scaling, device: str | torch.device, rest: Rest) -> Model:
    kind = getattr(presets, description["estimator"])
    model: Estimator = kind.__new__(kind)
    encoder, solver = _rebuild(description["encoder"], encoders), Solver(**description["solver"])
    own_heads = [_rebuild(head, heads) for head in description["heads"]]
    Estimator.__init__(model, encoder, own_heads, device=device, solver=solver, **description["options"])
    layout = Layout(scaling, encoder.infused)
    ensemble = model.assemble(layout, description["linear"] and LinearStateSpace(layout, description["linear"]))
    rebuild_followers(ensemble, description.get("followers", {}))
    model.adopt(ensemble, *rest, description.get("unstated", ()))
    return model


def _describe_members(model: Standalone) -> dict[str, Any]:
    if (name := type(model).__name__) not in catalogue():
        raise DataError(f"{name} could not be rebuilt from a file. Only cdeite's own estimators can be saved.")
    members = cast(list[Member], model.fitted.ensemble.replicates)
    shapes = [{"seed": member.seed, **member.shape} for member in members]
    return {"estimator": name, "options": model.options, "members": shapes}


def _from_members(description: dict[str, Any], scaling: Scaling, device: str | torch.device, rest: Rest) -> Model:
    model: Standalone = catalogue()[description["estimator"]](device=device, **description["options"])
    members = [model.member(Layout(scaling, model.infused), **shape) for shape in description["members"]]
    model.adopt(Committee(members).to(model.device).eval(), *rest)
    return model


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no model file at {str(path)!r}.")
    arrays, header = read_archive(path, "model", ["cdeite", "sha256"])
    tensors = {name: torch.tensor(array) for name, array in arrays.items()}
    if header["sha256"] != _digest(header["cdeite"], tensors):
        raise DataError(f"{str(path)!r} is damaged: its checksum does not match. Copy it or save it again.")
    description = json.loads(header["cdeite"])
    if description["format"] > FORMAT:
        raise DataError(
            f"{str(path)!r} has format {description['format']}, and this cdeite reads {FORMAT}. Upgrade cdeite."
        )
    if description["format"] == 1:  # It had one set of widths, whether or not treatment changed.
        tensors["calibration"] = torch.stack([tensors["calibration"]] * 2)
    if description["format"] < 3:  # It had not learned by when a choice is set, or an outcome first measured.
        tensors["support.chosen_by"] = torch.full_like(tensors["support.latest"], torch.inf)
        tensors["support.measured_by"] = torch.full_like(tensors["support.values"][0], torch.inf)
        tensors["support.has_baseline"] = torch.tensor([True])
    return description, tensors


def _digest(text: str, tensors: dict[str, Tensor]) -> str:
    """All the checksum that older files have. An older cdeite needs it to get as far as the format's number."""
    return hashlib.sha256(
        b"".join([text.encode(), *(tensors[name].numpy().tobytes() for name in sorted(tensors))])
    ).hexdigest()


def _is_own(part: object, module: object) -> bool:
    return type(part) in (getattr(module, type(part).__name__, None), AbsentHead)


def _describe(part: object) -> dict[str, Any]:
    settings = (
        {field.name: getattr(part, field.name) for field in fields(part) if field.init} if is_dataclass(part) else {}
    )
    return {"class": type(part).__name__, "settings": settings}


def _rebuild(description: dict[str, Any], module: object) -> Any:
    kind = AbsentHead if description["class"] == AbsentHead.__name__ else getattr(module, description["class"])
    return kind(**description["settings"])
