"""Floors for the shipped model on the public test splits."""

import json

import pytest

from support.cli import run_cli
from support.environment import PHOTOS_DIRECTORY, requires_photos

# Sensitivity is the fraction of referable patients not cleared, and specificity the fraction of other patients
# cleared, so a retake counts against specificity. IDRiD has no patient IDs: each of its photos is a patient.
FLOORS = {
    "idrid": {"sensitivity": 0.9, "specificity": 0.45, "kappa": 0.75, "auc": 0.93, "gate_passed": 0.95},
    "deepdrid": {"sensitivity": 0.98, "specificity": 0.45, "kappa": 0.8, "auc": 0.93},
}
# The model gives grade 0 to two of IDRiD's 32 severe test photos, as the model card states.
MAX_SEVERE_CLEARED = {"idrid": 2, "deepdrid": 0}


@requires_photos
@pytest.mark.parametrize("source", FLOORS)
def test_shipped_model_on_test_split_meets_floors(source):
    evaluation = json.loads(
        run_cli("evaluate", PHOTOS_DIRECTORY / source / "labels.csv", "--split=test", "--json").stdout
    )
    visits = evaluation["visits"]
    measured = {
        "sensitivity": 1 - visits["referable"]["cleared"],
        "specificity": visits["other"]["cleared"],
        "kappa": evaluation["qwk"],
        "auc": evaluation["referable"]["auc"],
        "gate_passed": evaluation["gate"]["passed"],
    }
    assert {name: measured[name] for name, floor in FLOORS[source].items() if measured[name] < floor} == {}
    assert round(visits["severe"]["cleared"] * visits["severe"]["n"]) <= MAX_SEVERE_CLEARED[source]
