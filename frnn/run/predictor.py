"""Everything from raw sample to alarm, saved together."""

from dataclasses import dataclass
from pathlib import Path

from frnn.models.blueprint import Weights
from frnn.primitives.hdf5 import Format, read_arrays, write_arrays
from frnn.run.design import Design

PREDICTOR = Format("frnn predictor", version=1)


@dataclass(frozen=True)
class Predictor:
    design: Design
    weights: Weights
    threshold: float

    def save(self, path: Path) -> None:
        with PREDICTOR.create(path) as file:
            file["design"], file["threshold"] = self.design.model_dump_json(), self.threshold
            write_arrays(file.create_group("weights"), self.weights)

    @classmethod
    def load(cls, path: Path) -> "Predictor":
        with PREDICTOR.read(path) as file:
            design = Design.model_validate_json(file["design"][()])
            return cls(design, read_arrays(file["weights"]), float(file["threshold"][()]))
